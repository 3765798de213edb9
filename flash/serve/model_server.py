"""One attempt at serving: load the base, link to the server, and keep the adapters that it wants until told to stop."""

import asyncio
import gc
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.client.worker import WorkerClient
from flash.common.workspace import Workspace
from flash.core.events import Ended
from flash.core.machines import Device
from flash.core.states import Reason
from flash.core.wire import Assignment
from flash.plan.model_shapes import shape_of_loaded
from flash.serve.adapter_registry import AdapterRegistry
from flash.serve.adapters import skeleton
from flash.serve.engines.base import InferenceEngine
from flash.serve.engines.transformers_engine import TransformersEngine
from flash.serve.engines.vllm_engine import VllmEngine
from flash.serve.service import Service
from flash.serve.tunnel_client import TunnelClient
from flash.spec.jobs import ServingSpec
from flash.train.reporter import Reporter
from flash.train.setup import require_device

# With requests open and no token for this long, the worker is no longer told that work goes on.
STUCK_SECONDS = 60


async def serve(
    workspace: Workspace, client: WorkerClient, device: Device, reporter: Reporter, should_stop: Callable[[], bool]
) -> Ended:
    assignment = Assignment.model_validate_json(workspace.assignment.read_bytes())
    spec = ServingSpec.model_validate(assignment.spec)
    source = ModelSource(spec.model, spec.revision, spec.trust_remote_code)
    if source.name in assignment.folders:
        source = replace(source, name=str(workspace.model(source.name)))
    reporter.info(f"Device: {require_device(device)}")
    reporter.progress("loading the model")
    renderer = Renderer.load(source)
    with closing(open_backend(source, device, spec.max_lora_rank, assignment.cards)) as backend:
        reporter.info(f"Server: {backend.name}, with a context of {backend.context:,} tokens")
        gc.freeze()  # Or every full collection would walk the libraries, and hold up all streams meanwhile.
        shelf = AdapterRegistry(backend, renderer, workspace.root / "adapters", client.download_checkpoint, reporter)
        return await ModelServer(backend, shelf, client, reporter).run(should_stop)


def open_backend(source: ModelSource, device: Device, rank: int, cards: int) -> InferenceEngine:
    if device == "cuda" and (shape := shape_of_loaded((layers := skeleton(source)).config)).vllm:
        return VllmEngine(source, layers, shape, rank, cards)
    return TransformersEngine(source, device)


class ModelServer:
    def __init__(
        self, backend: InferenceEngine, shelf: AdapterRegistry, client: WorkerClient, reporter: Reporter
    ) -> None:
        self._backend, self._shelf, self._client, self._reporter = backend, shelf, client, reporter
        self._service = Service(backend, shelf)
        self._dialler = TunnelClient(client.url, client.token, self._service, reporter.detail)

    async def run(self, should_stop: Callable[[], bool]) -> Ended:
        service, dialling = self._service, asyncio.create_task(self._dialler.run())
        self._reporter.progress("serving")
        try:
            while self._backend.is_alive():
                service.is_closing = should_stop()
                is_last = service.is_closing and not service.open and self._dialler.has_sent_all
                if dialling.done():
                    dialling.result()
                await self._take_stock(is_last)
                if is_last:
                    return Ended(reason=Reason.CANCELLED)
                if not service.open or time.monotonic() - service.moved_at < STUCK_SECONDS:
                    self._reporter.tick()
            return Ended(reason=Reason.TRAINER_KILLED, message=f"{self._backend.name}'s engine died")
        finally:
            dialling.cancel()

    async def _take_stock(self, is_last: bool) -> None:
        wanted = await asyncio.to_thread(self._client.tell_stock, self._shelf.stock())
        if is_last:
            return
        if self._dialler.has_linked.is_set():  # Or it would be ready, and could not be reached.
            await self._shelf.keep(wanted.adapters)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._shelf.changed.wait(), wanted.pace)
