"""Images that are built on this side and pushed, for `build.push`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar, cast

from gpufleet.agent.transfer.blobs import digest_of
from gpufleet.agent.transfer.manifest import Tree, build_key, decode
from gpufleet.bundles.contexts import written_out
from gpufleet.bundles.keeping import kept, straight_from
from gpufleet.bundles.packing import Bundle
from gpufleet.planning.launch import image_build
from gpufleet.spec.runs import JobSpec
from gpufleet.store.project import Store

Spec = TypeVar("Spec", bound=JobSpec)


@dataclass(frozen=True)
class Push:
    spec: JobSpec = field(repr=False)
    trees: list[Tree]
    read: Callable[[str], bytes]

    @classmethod
    def of_kept(cls, store: Store, spec: JobSpec, bundle_id: str | None) -> Self | None:
        if not (spec.build and spec.build.push and bundle_id):
            return None
        parcel = kept(store, bundle_id, with_build=True)
        return cls(spec, decode(parcel.read(parcel.manifest)), parcel.read)

    @classmethod
    def of_packed(cls, spec: JobSpec, bundle: Bundle) -> Self:
        parcels = [straight_from(source.root, source.tree) for source in bundle.sources]

        def read(digest: str) -> bytes:
            return next(parcel for parcel in parcels if digest in parcel.sizes).read(digest)

        return cls(spec, [source.tree for source in bundle.sources], read)

    @property
    def platform(self) -> str:
        """Not this machine's, which may be a laptop with another CPU."""
        return "linux/arm64" if self.spec.resources.cpu.arch == "arm" else "linux/amd64"

    @property
    def name(self) -> str:
        """The repository, with a tag that stands for the content."""
        build = image_build(self.spec)
        assert self.spec.build is not None
        assert build is not None
        content = build_key(self.trees, build.args, build.target)
        return f"{self.spec.build.push}:{content}-{self.platform.partition('/')[2]}"

    @property
    def id(self) -> str:
        return digest_of(self.name.encode())[:24]

    def files(self) -> tuple[Path, Path]:
        """Return the context and the Dockerfile."""
        return written_out(self.id, self.trees, self.read)


def with_image(spec: Spec, reference: str) -> Spec:
    """Return a spec whose image has been pushed as the plain one that hosts and clusters run."""
    return cast(Spec, spec.with_overrides({"build": None, "image": reference}))


def as_pushed(store: Store, spec: JobSpec, bundle_id: str | None) -> JobSpec:
    push = Push.of_kept(store, spec, bundle_id)
    image = store.images.get(push.id) if push else None
    return with_image(spec, image.reference) if image else spec
