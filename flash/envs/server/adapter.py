"""A user's environment, with a default for each part of the contract that it leaves out."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from flash.core.errors import InputError
from flash.core.images import ImageData
from flash.core.messages import Message, Tool, images_of
from flash.data.formats.columns import IMAGE_COLUMNS, ColumnFinder, Columns
from flash.data.formats.conversations import Conversation, column_images, has_image_part, row_tools, to_conversation
from flash.data.formats.images import ImageLoader, cell_images, file_loader, looks_like_image, with_images
from flash.data.formats.messages import clean_messages, marked_messages, says_something, with_system
from flash.envs import api
from flash.envs.datasets import USUAL_NAMES, positional_id, task_example
from flash.envs.server.tools import Toolbox
from flash.envs.server.user_code import call, defines, is_freesolo

BY_RESPONSE = ("score_responses", "score_response")
BY_EPISODE = ("score_episodes", "score_episode")
_METHODS = ("start_episode", "build_prompt_messages", "step_episode", "max_episode_turns", "sft_completion")
MAX_CONCURRENCY = 1024


@dataclass(slots=True)
class AdaptedRow:
    """A row as the user's code gets it, with what Flash knows of it."""

    example: Any
    """The TaskExample that the user's code gets."""
    load: ImageLoader
    """For the images that it, or the code, names."""
    columns: Columns | None = None
    """None where the user's code made the example itself."""
    suite: Any = None
    case: Any = None
    images: list[ImageData] | None = None
    chat: Conversation | None = None
    """These two are kept once they are known, since images take time to read."""
    is_rejected: bool = False
    """Whether a column marks its answer as a bad one."""

    def conversation(self) -> Conversation:
        """Of a row that has columns."""
        assert self.columns
        self.chat = self.chat or to_conversation(self.example.record, self.columns, self.load)
        return self.chat


class EnvironmentAdapter:
    """Gives one interface to Flash's environments, the Freesolo SDK's, and TRL's reward functions."""

    def __init__(self, environment: Any, entry: Path, settings: dict[str, Any]) -> None:
        name = entry.name
        self._folder = entry.parent
        self._data_file = settings["offered"].get("dataset_path")  # Its own rows may come from that.
        self._loaders: dict[str | None, ImageLoader] = {}
        if isinstance(environment, list | tuple) or (callable(environment) and not isinstance(environment, type)):
            functions = environment if isinstance(environment, list | tuple) else [environment]
            if not any(defines(environment, method) for method in (*_METHODS, "score_response")):
                environment = SimpleNamespace(reward_funcs=functions)
        self.environment = environment
        self._prompt_text = settings["prompt_text"]
        self.needs_answers = settings["needs_answers"]
        self._own: dict[str, Callable[..., Any]] = {
            method: getattr(environment, method) for method in _METHODS if defines(environment, method)
        }
        self._opener = self._own.get("start_episode") or self._own.get("build_prompt_messages")
        input_column, output_column = settings["columns"]
        self.finder = ColumnFinder(input_column, output_column, lenient=self._opener is not None)
        self._from_sdk = is_freesolo(environment)
        # The SDK's own classes, in case the user's code asks what it was given.
        self.sdk: Any = sys.modules["freesolo.environments"] if self._from_sdk else api
        self.step_episode = self._own.get("step_episode")
        # The SDK gives `tools` no meaning, so an environment of its kind that steps by itself may keep anything there.
        tools = None if self._from_sdk and self.step_episode else getattr(environment, "tools", None)
        self.image_observations = bool(getattr(environment, "image_observations", False))
        self.toolbox = Toolbox(tools if isinstance(tools, list | tuple) else [], self.image_observations)
        if tools and not self.toolbox.schemas and not self._from_sdk:
            raise InputError(f"{name}: `tools` must be a list of functions or JSON schemas, not {type(tools).__name__}")
        self.multi_turn = bool(self.step_episode or self.toolbox.functions)
        if isinstance(environment, type):
            raise InputError(f"{name}: load_environment() returned the class {environment.__name__}; call it")
        scores = any(defines(environment, method) for method in (*BY_RESPONSE, *BY_EPISODE))
        if not (self._own or scores or hasattr(environment, "dataset") or hasattr(environment, "reward_funcs")):
            kind = type(environment).__name__
            raise InputError(f"{name}: load_environment() returned {kind}, which has no score_response")

    @property
    def concurrency(self) -> int:
        if not getattr(self.environment, "reward_thread_safe", True):
            return 1
        return min(max(int(getattr(self.environment, "max_score_concurrency", 32) or 1), 1), MAX_CONCURRENCY)

    def row(self, given: Any, index: int = 0, named: bool = True, file: str | None = None) -> AdaptedRow:
        """Adapt a row. `named` says that the spec's column names hold for it, as they do not for a suite's case."""
        if not isinstance(given, dict):
            return AdaptedRow(given, self.loader(file))
        finder = self.finder if named else USUAL_NAMES
        given = finder.with_nested(given)
        columns = finder.find(given)
        example = task_example(given, columns, self.multi_turn)
        given.setdefault("id", positional_id(index))
        if self._from_sdk:
            example = sys.modules["freesolo.datasets"].TaskExample(**vars(example))
        return AdaptedRow(example, self.loader(file), columns)

    def loader(self, file: str | None = None) -> ImageLoader:
        file = file or self._data_file
        if file not in self._loaders:
            self._loaders[file] = file_loader(Path(file) if file else None, self._folder)
        return self._loaders[file]

    def images(self, row: AdaptedRow) -> list[ImageData]:
        """The row's own images, as against those that the code adds."""
        if row.images is None:
            record = getattr(row.example, "record", None) or {}
            if row.columns and (row.columns.is_conversation or has_image_part(record.get(row.columns.input))):
                chat = row.conversation()
                row.images = images_of(chat.prompt + chat.answer[: self._logged_turns(row)])
            elif row.columns and not self._opener:
                row.images = images_of(row.conversation().prompt)
            else:  # To the code, `image` may mean something else, such as a container's.
                named = (one for name in IMAGE_COLUMNS for one in cell_images(record.get(name)))
                given = column_images(record, row.columns) if row.columns else list(named)
                row.images = [row.load(one) for one in given if looks_like_image(one)]
        return row.images

    def input(self, row: AdaptedRow) -> str:
        return "".join(map(repr, self.images(row))) + api.as_text(row.example.input)

    def raw_input(self, given: Any) -> Any:
        if isinstance(given, dict):
            try:
                given = self.finder.with_nested(given)
                return given[self.finder.find(given).input]
            except InputError:
                return None
        return given if isinstance(given, str) else getattr(given, "input", None)

    def opening(self, row: AdaptedRow) -> list[Message]:
        if self._opener:
            messages = _returned(self._opener, marked_messages, row, self._prompt_text)
            shown = images_of(messages)  # Code that shows images itself gets no more.
            messages = with_images(messages, [] if shown and all(shown) else self.images(row))
        elif row.columns:
            chat = row.conversation()
            messages = chat.prompt + chat.answer[: self._logged_turns(row)]
        else:
            messages = with_images([{"role": "user", "content": api.as_text(row.example.input)}], self.images(row))
        return with_system(messages, self._prompt_text) if messages else []

    def tools(self, row: AdaptedRow) -> list[Tool]:
        if self.toolbox.schemas or self._from_sdk or not row.columns:
            return self.toolbox.schemas
        return row_tools(row.example.record, row.columns)

    def reference(self, row: AdaptedRow) -> tuple[list[Message], bool]:
        """The reference up to the assistant's last turn, and whether there is more after that."""
        messages = self._given_reference(row)
        end = len(messages)
        while end and not says_something(messages[end - 1]):
            end -= 1
        if all(message.get("weight") == 0 for message in messages if says_something(message)):
            return [], False
        return messages[:end], 0 < end < len(messages)

    def earlier_turns(self, row: AdaptedRow) -> int:
        """How many messages at the end of the opening SFT learns from too."""
        return 0 if self._opener else self._logged_turns(row)

    def max_turns(self, row: AdaptedRow) -> int:
        # A suite that grades single answers gets single answers, unless tools are the way to one.
        plain_case = row.suite and not row.suite.grades_episodes and not self.toolbox.functions
        if not self.multi_turn or plain_case:
            return 1
        own = self._own.get("max_episode_turns")
        turns = call(own, row.example) if own else api.DEFAULT_TURNS
        if not hasattr(turns, "__index__") or turns < 1:
            raise InputError(f"max_episode_turns returned {turns!r}, not a whole number from 1 up")
        return min(int(turns), api.MAX_TURNS)

    def _given_reference(self, row: AdaptedRow) -> list[Message]:
        if not self.needs_answers:  # A row that is to be labelled lacks what the code would make its answer of.
            return []
        if own := self._own.get("sft_completion"):
            if not row.suite:
                return _returned(own, clean_messages, row)
        elif row.is_rejected:
            return []
        elif row.columns and (row.columns.is_conversation or not self._opener):
            return row.conversation().answer[self._logged_turns(row) :]
        return clean_messages(api.target_messages(getattr(row.example, "output", None)), row.load)

    def _logged_turns(self, row: AdaptedRow) -> int:
        """A single-turn environment samples and scores a log's last turn. This many messages lead up to it."""
        if self.multi_turn or not (row.columns and row.columns.is_conversation):
            return 0
        return row.conversation().last_turn or 0


def _returned(
    method: Callable[..., Any], clean: Callable[[Any, ImageLoader], list[Message]], row: AdaptedRow, *arguments: Any
) -> list[Message]:
    messages = call(method, row.example, *arguments)
    try:
        return clean(messages, row.load)
    except InputError as error:
        raise InputError(f"in what {getattr(method, '__name__', method)} returned, {error}") from None
