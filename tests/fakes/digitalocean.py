"""A fake DigitalOcean and AMD Developer Cloud, with the API's known quirks."""

import base64
import hashlib

from tests.fakes.cloud import FakeCloud, Size, Vm, route
from tests.fakes.faults import Reply

_ERROR_IDS = {401: "Unauthorized", 403: "forbidden", 404: "not_found", 422: "unprocessable_entity"}
_IMAGES = ("ubuntu-24-04-x64", "gpu-amd-base", "gpu-h100x1-base", "gpu-h100x8-base")


class FakeDigitalOcean(FakeCloud):
    TYPE, BASE, SPEC = "digitalocean", "/v2", "digitalocean.openapi.json"
    CREATE, LIST, DELETE = ("POST", "/droplets$"), ("GET", "/droplets$"), ("DELETE", "/droplets/")

    def __init__(self, lab=None):
        self.may_tag = True
        self.projects: dict[str, list[str]] = {"research": []}
        super().__init__(lab)

    def catalogue(self):
        return [
            Size("gpu-mi300x1-192gb", 1.99, 20, 240, 720, ["atl1", "tor1"], 1, "amd_mi300x", 192),
            Size("s-4vcpu-8gb", 0.07143, 4, 8, 160, ["atl1", "nyc3"]),
            Size("gpu-mi300x1-192gb-spot", 1.2, 20, 240, 720, ["atl1"], 1, "amd_mi300x", 192),
            Size("gpu-h100x8-640gb", 23.92, 160, 1920, 2046, ["nyc3"], 8, "nvidia_h100", 80),
        ]

    def error(self, status, message):
        return Reply(status, {"id": _ERROR_IDS[status], "message": message})

    def paged(self, request, key: str, items: list) -> Reply:
        number = int(request.query.get("page", 1))
        size = min(int(request.query.get("per_page", 20)), self.page_size)
        page, more = self.page(items, (number - 1) * size, size)
        links = {"links": {"pages": {"next": f"{self.url}/{key}?page={number + 1}"}}} if more else {}
        return Reply(200, {key: page, "meta": {"total": len(items)}, **links})

    @route("GET", "/sizes")
    def list_sizes(self, request):
        return self.paged(request, "sizes", [_size(size) for size in self.sizes])

    @route("GET", "/volumes")
    def list_volumes(self, request):
        """Doctor asks every account, also one that has never had a volume."""
        return self.paged(request, "volumes", [])

    @route("GET", "/droplets")
    def list_droplets(self, request):
        gpus = request.query.get("type") == "gpus"
        droplets = [self.droplet(vm) for vm in self.machines if bool(vm.size.gpus) == gpus]
        return self.paged(request, "droplets", droplets)

    @route("POST", "/droplets")
    def create_droplet(self, request):
        body = request.json
        size, region = self.size(body["size"]), body["region"]
        if body.get("tags") and not self.may_tag:
            return self.error(403, "You are not authorized to perform this operation")
        if not (size and body["image"] in _IMAGES and set(body["ssh_keys"]) <= set(self.ssh_keys)):
            return self.error(422, "You specified an invalid size, image or key.")
        if not self.has_quota:
            return self.error(422, "Creating this droplet will exceed your GPU limit.")
        if region not in size.regions or self.no_stock(size, region):
            return self.error(422, "Size is not available in this region.")
        keys = [self.ssh_keys[key] for key in body["ssh_keys"]]
        vm = self.create(body["name"], size, region, body, body.get("tags", []), keys)
        # Tags and addresses come later.
        return Reply(
            202, {"droplet": self.droplet(vm) | {"status": "new", "tags": [], "networks": {"v4": []}}}
        )

    @route("GET", r"/droplets/(\d+)")
    def get_droplet(self, request, vm_id):
        vm = self.vm(vm_id)
        return Reply(200, {"droplet": self.droplet(vm)}) if vm else self.not_found()

    @route("DELETE", r"/droplets/(\d+)")
    def delete_droplet(self, request, vm_id):
        if not (vm := self.vm(vm_id)):
            return self.not_found()
        self.delete(vm, request)
        return Reply(204)

    @route("GET", "/account/keys/(.+)")
    def get_key(self, request, fingerprint):
        known = fingerprint in self.ssh_keys
        return Reply(200, {"ssh_key": {"id": 1, "fingerprint": fingerprint}}) if known else self.not_found()

    @route("POST", "/account/keys")
    def add_key(self, request):
        key = request.json["public_key"]
        fingerprint = hashlib.md5(base64.b64decode(key.split()[1])).digest().hex(":")
        if fingerprint in self.ssh_keys:
            return self.error(422, "SSH Key is already in use on your account")
        self.ssh_keys[fingerprint] = key
        return Reply(201, {"ssh_key": {"id": 1, "fingerprint": fingerprint}})

    @route("GET", "/projects")
    def list_projects(self, request):
        return self.paged(request, "projects", [{"id": f"id-{name}", "name": name} for name in self.projects])

    @route("POST", "/projects/id-(.+)/resources")
    def assign(self, request, name):
        self.projects[name] += request.json["resources"]
        return Reply(200, {"resources": []})

    def not_found(self) -> Reply:
        return self.error(404, "The resource you requested could not be found.")

    def droplet(self, vm: Vm) -> dict:
        up = vm.booted.is_set()
        addresses = [
            {"ip_address": vm.private_address, "netmask": "255.255.255.0", "type": "private"},
            {"ip_address": vm.address, "netmask": "255.255.240.0", "type": "public"},
        ]
        return {
            "id": int(vm.id),
            "name": vm.name,
            "status": vm.state or ("active" if up else "new"),
            "tags": vm.tags if up else [],
            "size": _size(vm.size),
            "region": {"slug": vm.region},
            "networks": {"v4": addresses if up else []},
        }


class FakeAmdDeveloperCloud(FakeDigitalOcean):
    TYPE = "amddevcloud"

    def catalogue(self):
        return [
            Size("gpu-mi300x1-192gb-devcloud", 1.99, 20, 240, 720, ["atl1"], 1, "amd_mi300x", 192),
            Size("gpu-mi300x8-1536gb-devcloud", 15.92, 160, 1920, 2046, ["atl1"], 8, "amd_mi300x", 192),
        ]


def _size(size: Size) -> dict:
    vram = {"amount": size.gpus * size.gpu_memory_gb, "unit": "gib"}
    return {
        "slug": size.name,
        "vcpus": size.cpus,
        "memory": size.memory_gb * 1024,
        "disk": size.disk_gb,
        "price_hourly": size.price,
        "available": True,
        "regions": size.regions,
        **({"gpu_info": {"count": size.gpus, "model": size.gpu, "vram": vram}} if size.gpus else {}),
    }
