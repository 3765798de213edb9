"""The manual agrees with the product."""

import pytest

from flash.common.settings import Settings
from reference.pages import generated_pages
from tests.support.harness.manual import PAGES, ROOT, claims, faults


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in generated_pages().items() if path.read_text() != text]
    assert not stale, "run `make reference`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_specs_names_and_links_hold(page):
    assert any(claims(page))
    assert not (found := list(faults(page))), "\n".join(found)


def test_the_readme_leads_to_every_page_and_the_pages_name_every_setting():
    readme, manual = (ROOT / "README.md").read_text(), "".join(page.read_text() for page in PAGES)
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []
    assert [name for name in Settings.model_fields if f"FLASH_{name.upper()}" not in manual] == []


@pytest.mark.parametrize(
    ("right", "old", "new"),
    [
        ("Run `flash runs list`.", "list", "lits"),
        ("| `flash runs log RUN [-f]` |\n|---|", "-f", "-g"),
        ("Run `flash runs status RUN`.", "RUN", "RUN OTHER"),
        ("Run `flash -v train --cost`.", "--cost", "--price"),
        ("```sh\nflash runs status RUN  # a comment\n```", " RUN", ""),
        ("```console\n$ flash runs list --state done\n```", "done", "finished"),
        ("```bash\nid=$(A=1 flash train spec.toml \\\n  --gpus 8 --json | jq .id)\n```", "8", "9"),
        ("```yaml\n- run: flash train spec.toml --set train.epochs=3\n```", "epochs", "epoch"),
        ("Run `flash train spec.toml --set train.epochs=3`.", "=3", "=0"),
        ("Run `flash train examples/sft/spec.toml`.", "sft", "dpo"),
        ("Run `flash train examples/sft/spec.toml --set train.batch_size=4`.", "batch", "group"),
        ("Run `flash-server --port 80`.", "port", "listen"),
        ("Run `make demo LOCK=cpu`.", "demo", "show"),
        ("Run `python -m benchmarks.plane.dashboard --steps 5`.", "plane.", ""),
        ("Run `pytest -s tests/e2e/test_docs.py`.", "docs", "books"),
        ("```toml\n[train]\ngroup_size = 4\n```", "group_size", "groups"),
        ('```toml\nalgorithm = "grpo"\n[train]\ngroup_size = 4\n```', "grpo", "sft"),
        ("Set `gpu.spot`.", "gpu", "train"),
        ("Set `[gpu] count = 2`.", "2", "20"),
        ('Set `prefer = "time"`.', "time", "speed"),
        ("Set `lora_rank`.", "rank", "ranking"),
        ("Set `FLASH_DATA_DIR`.", "DIR", "FOLDER"),
        ("Add `--require-gain X`.", "gain", "profit"),
        ("```python\nfrom flash.client import Client\n```", "import Client", "import Customer"),
        ("# A `b` c\n[It](#a-b-c)", "-c)", ")"),
        ("![It](page.md)", "page", "picture"),
    ],
)
def test_the_check_finds_a_planted_fault(right, old, new, tmp_path):
    (page := tmp_path / "page.md").write_text(right)
    assert list(faults(page)) == []
    page.write_text(right.replace(old, new))
    assert len(list(faults(page))) == 1
