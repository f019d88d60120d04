"""What a cloud has for rent, and what it has rented out."""

import math
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

APPROVED_OFFERS = 3
"""How many offers a plan shows, and so may fall over to, unless the user asks for more."""


class Shape(BaseModel):
    """A machine's nominal sizes, as they are sold. Sizes are in GB of 1024 MB."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    cpus: int
    memory_gb: float
    disk_gb: float
    arch: str = "x86"
    gpu_count: int = 0
    gpu_vendor: str | None = None
    gpu_name: str | None = None
    gpu_memory_gb: float | None = None


class DiskChoice(BaseModel):
    """The sizes in which a machine's disk can be ordered."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    min_gb: int
    max_gb: int
    price_per_gb: float = 0.0
    """Dollars per hour."""
    steps: dict[int, float] = {}
    """Instead, where only these sizes are sold: the dollars per hour of each."""


class Offer(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    backend: str
    region: str
    instance_type: str
    shape: Shape
    price: float
    """Dollars per hour for the whole machine."""
    minimum_minutes: int = 0
    """The time that is charged however soon the machine is deleted."""
    billing_minutes: int = 0
    """Time is charged in whole steps of this length. 0 where they are too short to matter."""
    stock: int | None = None
    """How many are left, where the cloud tells."""
    obstacle: str | None = None
    """Why this account cannot rent it whatever the stock, to follow its name."""
    spot: bool = False
    boot_timeout_seconds: int = 20 * 60
    zones: list[str] = []
    """The availability zones in which it can be had, where the cloud has any."""
    disk_choice: DiskChoice | None = None
    """None if the disk is fixed. Otherwise `launch` orders `shape.disk_gb`, which `price` includes."""
    private_network: bool = False
    """Whether the machines of a cluster in this region reach each other privately."""
    tag_pattern: str | None = None
    """What each tag, written as `name=value`, must match. None if the cloud has no tags."""
    request: dict[str, Any] = {}
    """Whatever the cloud's own module needs in order to rent this."""

    @property
    def minimum_charge(self) -> float:
        return self.price * self.minimum_minutes / 60

    @property
    def sold_out(self) -> bool:
        return self.stock == 0

    @property
    def place(self) -> tuple[str, str]:
        return self.backend, self.region

    def with_disk(self, size_gb: float) -> Self:
        """Return the offer with the disk nearest to this size that can be ordered, and its price."""
        if self.disk_choice is None:
            return self
        size_gb = min(max(math.ceil(size_gb), self.disk_choice.min_gb), self.disk_choice.max_gb)
        price = round(self.price + (size_gb - self.shape.disk_gb) * self.disk_choice.price_per_gb, 6)
        if steps := self.disk_choice.steps:
            size_gb = min(step for step in steps if step >= size_gb)
            price = round(self.price + steps[size_gb] - steps[int(self.shape.disk_gb)], 6)
        shape = self.shape.model_copy(update={"disk_gb": float(size_gb)})
        return self.model_copy(update={"shape": shape, "price": price})


class Wishes(BaseModel):
    """What is asked of a machine beyond its offer."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    tags: dict[str, str] = {}
    zones: list[str] = []
    """The availability zones to choose from. Empty means any."""
    cluster: str | None = None
    """A name, fit for a host name, that the machines which must reach each other privately share."""
    open_ports: list[int] = []
    """TCP ports to open to the internet besides SSH. Only a gateway has any."""


NO_WISHES = Wishes()


class PrivateAddress(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    ip: str = Field(pattern=r"^\d{1,3}(\.\d{1,3}){3}$")
    prefix_length: int | None = None
    """The size of the network that holds its peers. None leaves it to the machine's own setting."""
    mac: str | None = Field(None, pattern=r"^[0-9A-Fa-f:]*$")
    """The interface to give the address to, if the cloud leaves that undone."""


class CloudMachine(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    id: str
    """Unique to one rental and never reused, unlike the name and the address."""
    name: str
    mark: str
    """The text in the place where ownership marks go, whoever wrote it. Empty if there is none."""
    shape: Shape
    hostname: str | None
    port: int = 22
    user: str
    region: str | None = None
    instance_type: str | None = None
    interrupted: bool = False
    """The cloud has taken it back. It will not work again, but must still be deleted."""
    remnant: bool = False
    """It has been deleted, by whomever, but some of its parts still bill. `terminate` deletes those."""
