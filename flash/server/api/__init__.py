"""The REST API: the application, its middleware and its routers."""
