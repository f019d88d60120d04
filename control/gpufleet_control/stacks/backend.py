"""Where Pulumi keeps a project's state: in its folder, in its bucket, or in a backend of the team's choice."""

from gpufleet.store.checkpoints import PULUMI_PROJECT
from gpufleet.store.files import private_folder
from gpufleet.store.project import STATE, Store


def is_separate(store: Store) -> bool:
    """Whether the state is in a backend that only Pulumi can read, so that the store keeps copies."""
    return bool(store.link and store.link.state_url)


def pulumi_project(store: Store) -> str:
    # Several of our projects may share such a backend.
    return f"gpufleet-{store.keys.project_id}" if is_separate(store) else PULUMI_PROJECT


def state_environment(store: Store) -> dict[str, str]:
    if store.link and store.link.state_url:
        backend = {"PULUMI_BACKEND_URL": store.link.state_url}
    elif store.bucket:
        client = store.bucket.client
        backend = {"PULUMI_BACKEND_URL": client.address.pulumi_url(STATE), **client.keys.environment}
    else:
        backend = {"PULUMI_BACKEND_URL": private_folder(store.checkpoints.folder).as_uri()}
    return {**backend, "PULUMI_CONFIG_PASSPHRASE_FILE": str(store.keys.passphrase_file)}
