"""The environment server, which runs a user's code. It needs only the standard library: `pip` may replace the rest."""

OUT_OF_MEMORY_STATUS = 86
# It names the folder of `environment.pip`, which sandboxed code may read too.
PACKAGES_VARIABLE = "FLASH_ENVIRONMENT_PACKAGES"
