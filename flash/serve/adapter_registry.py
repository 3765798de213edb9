"""The adapters that this machine serves. One is answered from only after its probe, and stays while it has requests."""

import asyncio
import math
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from flash.chat.renderer import Renderer
from flash.core.deployments import SERVED_FILES, Adapter, Served, ServingHeartbeat
from flash.core.errors import FlashError, InputError, RefusedError, UnavailableError
from flash.core.probe import PROBE_CHAT, PROBE_FILE, LogprobProbe, distance, probe_tokens, scored_count
from flash.core.prompting import PROMPTING_FILE, Prompting
from flash.core.wire import Checkpoint
from flash.serve.adapters import keep_own_names, require_fit
from flash.serve.engines.base import InferenceEngine
from flash.serve.prompt_builder import PromptBuilder
from flash.train.reporter import Reporter

Fetch = Callable[[Checkpoint, Path, list[str]], None]
T = TypeVar("T", bound=BaseModel)


@dataclass
class LoadedAdapter:
    voice: PromptBuilder
    finding: str
    """What its probe found."""
    is_wanted: bool = True
    open: int = 0
    """Requests under way."""


class AdapterRegistry:
    def __init__(
        self, backend: InferenceEngine, renderer: Renderer, folder: Path, fetch: Fetch, reporter: Reporter
    ) -> None:
        self._backend = backend
        self._renderer = renderer
        self._folder = folder
        self._fetch = fetch
        self._reporter = reporter
        self._numbers = count(1)
        self._faults: dict[str, str] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self.loaded: dict[str, LoadedAdapter] = {}
        self.served: defaultdict[str, Served] = defaultdict(Served)
        """Since stock was last taken."""
        self.changed = asyncio.Event()

    def stock(self) -> ServingHeartbeat:
        busy = {key: Served() for key, one in self.loaded.items() if one.open}
        served = busy | self.served
        self.served = defaultdict(Served)
        findings = {key: one.finding for key, one in self.loaded.items()}
        self.changed.clear()
        return ServingHeartbeat(number=next(self._numbers), loaded=findings, faults=self._faults, served=served)

    async def keep(self, adapters: list[Adapter]) -> None:
        """Begins to load those that it lacks. Raises what has broken an earlier load, other than the adapter itself."""
        for key in [key for key, task in self._loading.items() if task.done()]:
            self._loading.pop(key).result()
        wanted = {one.id: one for one in adapters}
        self._faults = {key: fault for key, fault in self._faults.items() if key in wanted}
        for key, one in list(self.loaded.items()):
            one.is_wanted = key in wanted
            if not (one.is_wanted or one.open):
                del self.loaded[key]
                await self._backend.unload(key)
                shutil.rmtree(self._folder / key, ignore_errors=True)
        for key in wanted.keys() - self.loaded.keys() - self._faults.keys() - self._loading.keys():
            self._loading[key] = asyncio.create_task(self._stock_up(wanted[key]))

    async def _stock_up(self, adapter: Adapter) -> None:
        try:
            self.loaded[adapter.id] = loaded = await self._load(adapter, self._folder / adapter.id)
            self._reporter.info(f"Loaded {adapter.checkpoint.id}: {loaded.finding}")
        except (RefusedError, UnavailableError):
            raise
        except FlashError as error:
            self._faults[adapter.id] = str(error)
            self._reporter.warn(f"{adapter.checkpoint.id} is not served: {error}")
            shutil.rmtree(self._folder / adapter.id, ignore_errors=True)
        finally:
            self.changed.set()

    async def _load(self, adapter: Adapter, folder: Path) -> LoadedAdapter:
        checkpoint = adapter.checkpoint
        config = self._backend.config
        names = [name for name in SERVED_FILES if name in checkpoint.files]
        await asyncio.to_thread(self._fetch, checkpoint, folder, names)
        await asyncio.to_thread(keep_own_names, folder, config)
        changes = await asyncio.to_thread(require_fit, folder, self._backend.layers, config)
        prompting = _saved(Prompting, folder / PROMPTING_FILE) or Prompting(system=adapter.system)
        await self._backend.load(adapter.id, folder)
        try:
            finding = await self._probe(adapter.id, self._saved_probe(folder / PROBE_FILE), changes)
            return LoadedAdapter(PromptBuilder(self._renderer, adapter, prompting), finding)
        except InputError:
            await self._backend.unload(adapter.id)
            raise

    def _saved_probe(self, file: Path) -> LogprobProbe | None:
        saved = _saved(LogprobProbe, file)
        if saved and not all(0 <= token < self._backend.vocabulary for token in saved.tokens):
            raise InputError("it was trained on a model with another vocabulary")
        return saved

    async def _probe(self, adapter: str, saved: LogprobProbe | None, changes: bool) -> str:
        backend = self._backend
        renderer = self._renderer
        tokens = saved.tokens if saved else probe_tokens(renderer.samples(PROBE_CHAT)[-1].tokens, backend.context)
        adapted, base = [await backend.score(one, tokens, scored_count(tokens)) for one in (adapter, None)]
        found = LogprobProbe(tokens=tokens, adapted=adapted, base=base, rounded=backend.rounded)
        if not math.isfinite(found.shift):
            raise InputError("its log-probs are not finite")
        if saved and (fault := saved.fault(found)):
            raise InputError(f"what is served is not what was trained: {fault}")
        if not saved and changes and not found.shift:
            raise InputError("what is served is not what was trained: it answers as the base model does")
        from_base = f"{found.shift:.2g} from the base model's"
        if saved:
            return f"its log-probs are {distance(saved.adapted, adapted):.2g} from the checkpoint's, and {from_base}"
        return f"its checkpoint has no log-probs to compare; its keys fit, and its log-probs are {from_base}"


def _saved(kind: type[T], file: Path) -> T | None:
    try:
        return kind.model_validate_json(file.read_bytes()) if file.exists() else None
    except ValidationError:
        raise InputError(f"its {file.name} is damaged") from None
