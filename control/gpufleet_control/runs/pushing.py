"""Pushing a run's image before it is placed, so that no machine bills while it builds, or for a build that fails."""

from functools import partial

from gpufleet.errors import GpufleetError
from gpufleet.records.image import ImageRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.locks import LockHeld
from gpufleet.store.project import Store
from gpufleet_control.stacks.engine import hold_stack
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.images import Push
from gpufleet_providers.steps.jobs import spec_of
from gpufleet_providers.steps.stopping import abandon

_OUTPUT = "image"


def push_image(context: Context, run: RunRecord, *, wait: bool) -> None:
    """Push it unless that has been done for the same content. A failure is the run's."""
    store = context.store
    spec = spec_of(store, run) if run.bundle and run.queued else None
    push = Push.of_kept(store, spec, run.bundle) if spec else None
    if push is None or store.images.get(push.id):
        return
    with hold_stack(context, f"image.{push.id}", wait=wait) as stack:
        if store.images.get(push.id):
            return
        context.say(f"{run.name}: building and pushing {push.name}")
        try:
            stack.up(partial(_program, store, push))
            reference = stack.state.stack_outputs.get(_OUTPUT)
            if not (isinstance(reference, str) and reference):
                raise GpufleetError("The registry gave no digest for it.")
        except LockHeld:
            raise
        except GpufleetError as error:
            abandon(
                context, run, "creating_container_error", f"{push.name} was not built and pushed. {error}"
            )
        else:
            store.images.put(ImageRecord(id=push.id, reference=reference))
            store.events.record("run.image_pushed", run.name, f"Pushed {reference}")
        finally:
            # The image stays in its registry, so the stack has nothing left to manage.
            stack.remove()


def _program(store: Store, push: Push) -> None:
    import pulumi

    from pulumi_gpufleet.images import pushed_image

    pulumi.export(_OUTPUT, pushed_image("pushed", store, push))
