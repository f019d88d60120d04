"""`type: preset`: a search for a good way to serve one model."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gpufleet.spec.environment import Env
from gpufleet.spec.model import Model, Spec
from gpufleet.spec.mounts import FileMapping, Mount
from gpufleet.spec.placement import GatewayChoice, Placement
from gpufleet.spec.problems import Misfit
from gpufleet.spec.resources import Resources
from gpufleet.spec.values import BadValue, Count, Duration, PositiveCount, Text

MAX_PROMPT_LENGTH = 10_000
COMMAND = "command"

Framework = Literal["vllm", "sglang", "llama.cpp"]


class PresetModel(Model):
    repo: Text | None = None
    """This very model, as a Hugging Face repository or a path on the host."""
    name: Text | None = None
    """The name to serve `repo` under."""
    base: Text | None = None
    """A model that may be quantised."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"repo": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if self.model_fields_set not in ({"repo"}, {"repo", "name"}, {"base"}):
            raise Misfit("Give either 'base', or 'repo' with an optional 'name'.")
        return self


class PromptFile(Model):
    path: Text
    """A file that holds the prompt."""


def _prompt(value: object) -> str | PromptFile:
    if not isinstance(value, str):
        return PromptFile.model_validate(value)
    if not 0 < len(value) <= MAX_PROMPT_LENGTH:
        raise BadValue(f"Should be 1 to {MAX_PROMPT_LENGTH} characters long.")
    return value


class PresetAgent(Model):
    provider: Text
    """Only `command` can be run."""
    model: Text | None = None
    """Passed on to the command."""
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    """Passed on to the command."""
    command: Text | None = None
    """A shell command that reads the trials so far as JSON, and prints the next candidate."""
    timeout: Annotated[Duration, Field(ge=1)] = 600
    """How long the command may take for one answer."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"provider": COMMAND, **value} if isinstance(value, Mapping) and COMMAND in value else value

    @model_validator(mode="after")
    def _is_run_one_way(self) -> Self:
        if (self.provider == COMMAND) != bool(self.command):
            raise Misfit("Give either 'command' or another 'provider'.")
        return self


class PresetSpec(Placement, Spec):
    type: Literal["preset"] = "preset"
    base: Text | None = None
    """A model that may be quantised."""
    repo: Text | None = None
    """This very model, as a Hugging Face repository or a path on the host."""
    model: PresetModel | None = None
    """The long form of `base` or `repo`."""
    trials: PositiveCount | None = None
    """How many candidates to try. A search needs it."""
    concurrency: PositiveCount | None = None
    """How many requests the benchmark keeps in flight. A search needs it."""
    min_context_length: PositiveCount | None = None
    """The tokens of context that a candidate must hold. A search needs it."""
    max_ttft: PositiveCount | None = None
    """The longest median time to the first token, in milliseconds. A search needs it."""
    input_tokens: PositiveCount = 1024
    """The length of each made-up prompt."""
    output_tokens: Annotated[Count, Field(ge=2)] = 1024
    """The length of each answer."""
    shared_prefix_tokens: Count = 0
    """How much of its start every prompt has in common."""
    dataset: Text | None = None
    """A local file of prompts to send instead."""
    baseline: bool = True
    """Whether the first trial has the framework's stock settings."""
    previous: list[str] | None = None
    """The ids of earlier presets to build on."""
    prompt: Annotated[str | PromptFile, BeforeValidator(_prompt)] | None = None
    """Guidance for the agent."""
    agent: PresetAgent | None = None
    """What proposes candidates, instead of the built-in search."""
    gateway: GatewayChoice | None = None
    """The gateway of the exported service."""
    env: Env = Field(default_factory=dict)
    """Variables for every trial."""
    framework: Framework | None = None
    """The one framework to search."""
    image: Text | None = None
    """The image of every trial, instead of the framework's own."""
    launcher: Text | None = None
    """What to run in place of `vllm serve` or its like."""
    resources: Resources | None = None
    """The hardware to tune for. By default, the GPUs of one machine."""
    volumes: list[Mount] = Field(default_factory=list)
    """Volumes and host folders to mount in every trial."""
    files: list[FileMapping] = Field(default_factory=list)
    """Files to send to every trial."""

    @property
    def source(self) -> str:
        """The repository or path that the model is loaded from."""
        model = self.model
        return self.base or self.repo or (model and (model.base or model.repo)) or ""

    @property
    def served_name(self) -> str:
        return (self.model and self.model.name) or self.source

    @property
    def allows_variants(self) -> bool:
        """Whether the model may be quantised, which changes its answers."""
        return bool(self.base or (self.model and self.model.base))

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if len(self.model_fields_set & {"base", "repo", "model"}) != 1:
            raise Misfit("Give exactly one of 'base', 'repo' and 'model'.")
        if self.shared_prefix_tokens >= self.input_tokens:
            raise Misfit(f"Should be below 'input_tokens' ({self.input_tokens}).", "shared_prefix_tokens")
        if self.dataset == "random":
            raise Misfit("Leave this key out to get random prompts.", "dataset")
        for key in ("input_tokens", "output_tokens", "shared_prefix_tokens"):
            if self.dataset and key in self.model_fields_set:
                raise Misfit("Cannot be used with 'dataset', whose prompts have their own lengths.", key)
        return self
