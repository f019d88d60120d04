"""Captures come from corpus/smi. Whatever is named `synthetic` is made up, for want of a capture."""

import json
import os
import shutil

import pytest

from gpufleet.agent.accelerators import DockerAccess, ProbeError, docker_access, process_env
from gpufleet.agent.protocol import Gpu
from tests.agent.device_trees import TOPOLOGY, capture, captured_row, kinds

SLEEP = shutil.which("sleep")


def synthetic_row(uuid="GPU-1", name="Tesla T4", memory="15360"):
    return {"uuid": uuid, "name": name, "memory.total": memory}


def synthetic_entry(address, device_id="0x74b5", name="AMD Instinct MI300X VF", size=196288, **sections):
    asic = {"market_name": name, "device_id": device_id}
    return {"asic": asic, "bus": {"bdf": address}, "vram": {"size": size}, **sections}


def test_a_host_without_drivers_has_no_gpus_and_runs_no_tool(host):
    host.tool("bin/nvidia-smi", "exit 9")
    host.tool("bin/amd-smi", "exit 9")
    assert host.detect() == []


class TestKfd:
    def test_whole_cards_keep_the_drivers_render_nodes(self, host):
        host.captured_topology("mi210-8gpu")
        gpus = host.detect()
        assert kinds(gpus) == [("MI210", 64)] * 8
        buses = ["63", "43", "03", "26", "e3", "c3", "83", "a3"]
        assert [gpu.id for gpu in gpus] == [f"0000:{bus}:00.0" for bus in buses]
        assert [gpu.device for gpu in gpus] == [f"/dev/dri/renderD{minor}" for minor in range(128, 136)]
        assert not any(gpu.partition for gpu in gpus)

    def test_an_eighth_does_not_pass_for_a_whole_card(self, host):
        host.captured_topology("mi300x-cpx")
        gpus = host.detect()
        assert kinds(gpus) == [("MI300X", None)] * 63
        assert all(gpu.partition for gpu in gpus)
        assert len({gpu.id for gpu in gpus}) == 63
        assert [gpu.device for gpu in gpus] == [f"/dev/dri/renderD{minor}" for minor in range(128, 191)]
        assert [gpu.selector for gpu in gpus] == [str(index) for index in range(63)]

    def test_partitions_have_their_own_memory_across_gaps_and_domains(self, host):
        host.captured_topology("mi308x-cpx")
        gpus = host.detect()
        assert kinds(gpus) == [("MI308X", 48)] * 32
        assert (gpus[4].id, gpus[4].device) == ("0000:80:00.0", "/dev/dri/renderD136")
        assert (gpus[31].id, gpus[31].device) == ("0001:c9:00.3", "/dev/dri/renderD187")

    def test_synthetic_partitions_divide_a_shared_pool(self, host):
        for part in range(8):
            host.synthetic_node(part + 1, location_id=0x500 + part)
        host.write("sys/bus/pci/devices/0000:05:00.0/current_compute_partition", "CPX\n")
        assert [(gpu.memory_gb, gpu.partition) for gpu in host.detect()] == [(24, "CPX")] * 8

    def test_synthetic_cards_on_functions_of_one_slot_are_whole(self, host):
        for function in range(2):
            host.synthetic_node(function + 1, location_id=0x28 + function)
            host.write(f"sys/bus/pci/devices/0000:00:05.{function}/current_compute_partition", "SPX\n")
        assert [(gpu.memory_gb, gpu.partition) for gpu in host.detect()] == [(192, None)] * 2

    @pytest.mark.parametrize(("measured", "expected"), [(191.7, 192), (23.7, 23.7), (None, None)])
    def test_synthetic_virtual_function_is_as_large_as_it_measures(self, host, measured, expected):
        host.synthetic_node(1, memory_gb=measured, device_id=0x74B5)
        assert kinds(host.detect()) == [("MI300X", expected)]

    def test_synthetic_models_that_share_an_id_differ_by_memory(self, host):
        host.synthetic_node(1, memory_gb=23.98, device_id=0x744C)
        host.synthetic_node(2, memory_gb=19.98, device_id=0x744C)
        assert kinds(host.detect()) == [("RX7900XTX", 24), ("RX7900XT", 20)]

    def test_synthetic_unknown_models_go_by_product_name_or_core(self, host):
        host.synthetic_node(1, memory_gb=400, device_id=0x1111)
        host.write("sys/bus/pci/devices/0000:01:00.0/product_name", "AMD Instinct MI999X OAM\n")
        host.synthetic_node(2, memory_gb=8, device_id=0x2222, gfx_target_version=90010)
        assert kinds(host.detect()) == [("MI999X", 400), ("gfx90a", 8)]

    def test_synthetic_unreadable_node_is_skipped_and_not_counted(self, host):
        (host.root / TOPOLOGY / "nodes/1").mkdir(parents=True)
        host.synthetic_node(2)
        assert [(gpu.id, gpu.selector) for gpu in host.detect()] == [("0000:02:00.0", "0")]

    def test_synthetic_topology_with_no_readable_gpu_is_an_error(self, host):
        host.synthetic_node(0, simd_count=0)
        (host.root / TOPOLOGY / "nodes/1").mkdir()
        with pytest.raises(ProbeError, match="can be read"):
            host.detect()

    def test_synthetic_card_that_the_driver_did_not_start_is_an_error(self, host):
        host.synthetic_node(0, simd_count=0)
        assert host.detect() == []
        host.write("sys/bus/pci/devices/0000:05:00.0/vendor", "0x1002\n")
        host.write("sys/bus/pci/devices/0000:05:00.0/device", "0x74a1\n")
        with pytest.raises(ProbeError, match="has not started the MI300X at 0000:05:00"):
            host.detect()

    def test_synthetic_incomplete_node_is_an_error(self, host):
        host.write(f"{TOPOLOGY}/nodes/1/properties", "simd_count 4\n")
        with pytest.raises(ProbeError, match="nodes/1/properties lacks"):
            host.detect()


class TestAmdSmi:
    @pytest.mark.parametrize(
        ("name", "address", "kind", "integrated"),
        [
            ("static-bare-rx6600", "0000:0b:00.0", ("RX6600", 8), False),
            ("static-rocm6.3-strix-halo", "0000:c4:00.0", ("StrixHalo", 32), True),
        ],
    )
    def test_captures(self, host, name, address, kind, integrated):
        host.amd_smi(capture(f"amd-smi/{name}.json"), {address: 129}, folder="opt/rocm/bin")
        [gpu] = host.detect()
        assert kinds([gpu]) == [kind]
        assert (gpu.id, gpu.device, gpu.integrated) == (address, "/dev/dri/renderD129", integrated)

    @pytest.mark.parametrize(
        ("name", "kind"),
        [("static-wrapped-mi210", ("MI210", 64)), ("static-asic-wrapped-rx7900xtx", ("RX7900XTX", 24))],
    )
    def test_wrapped_captures_with_a_synthetic_address(self, host, name, kind):
        document = json.loads(capture(f"amd-smi/{name}.json"))
        document["gpu_data"][0]["bus"] = {"bdf": "0000:03:00.0"}
        host.amd_smi(json.dumps(document), {"0000:03:00.0": 128})
        assert kinds(host.detect()) == [kind]

    def test_a_gpu_without_an_address_is_an_error(self, host):
        host.amd_smi(capture("amd-smi/static-wrapped-mi210.json"), {})
        with pytest.raises(ProbeError, match="no PCI address"):
            host.detect()

    def test_a_gpu_without_a_render_node_is_an_error(self, host):
        host.amd_smi(capture("amd-smi/static-bare-rx6600.json"), {})
        with pytest.raises(ProbeError, match="leads to no render node"):
            host.detect()

    def test_synthetic_virtual_functions_after_warnings(self, host):
        entries = [synthetic_entry("0000:05:00.0"), synthetic_entry("0000:C1:00.0", size="196288 MB")]
        output = "[WARNING] not in the render group\n" + json.dumps(entries, indent=4)
        host.amd_smi(output, {"0000:05:00.0": 136, "0000:c1:00.0": 128})
        gpus = host.detect()
        assert kinds(gpus) == [("MI300X", 192)] * 2
        assert [(gpu.id, gpu.selector) for gpu in gpus] == [("0000:c1:00.0", "0"), ("0000:05:00.0", "1")]

    def test_synthetic_name_comes_from_the_board_when_the_chip_has_none(self, host):
        board = {"product_name": "AMD Instinct MI999X OAM"}
        entry = synthetic_entry("0000:05:00.0", "0x1111", "0x1111", board=board, vram="N/A")
        host.amd_smi(json.dumps([entry]), {"0000:05:00.0": 128})
        assert kinds(host.detect()) == [("MI999X", None)]

    @pytest.mark.parametrize("output", ["", "[]", '{"error": "no driver"}', '[{"asic": '])
    def test_synthetic_success_without_gpus_is_an_error(self, host, output):
        host.amd_smi(output, {})
        with pytest.raises(ProbeError, match="instead of its GPUs"):
            host.detect()


class TestNvidia:
    @pytest.mark.parametrize(
        ("name", "kind", "capability"),
        [
            ("h100", ("H100", 80), "9.0"),
            ("h200", ("H200", 141), "9.0"),
            ("l40s", ("L40S", 48), "8.9"),
            ("rtx4080super", ("RTX4080SUPER", 16), "8.9"),
            ("gb10", ("GB10", None), None),
            ("a100-mig-unprivileged", ("A100", 80), None),
        ],
    )
    def test_captures(self, host, name, kind, capability):
        row = captured_row(name)
        host.nvidia_smi([row])
        assert host.detect() == [Gpu(row["uuid"], "nvidia", *kind, compute_capability=capability)]

    def test_gb10_has_the_systems_memory(self, host):
        host.nvidia_smi([captured_row("gb10")])
        host.write("proc/meminfo", "MemTotal:       125513944 kB\n")
        assert kinds(host.detect()) == [("GB10", 119.7)]

    def test_mig_instances_stand_in_for_their_card_beside_a_synthetic_whole_one(self, host):
        rows = [captured_row("h100-mig"), captured_row("h100") | {"uuid": "GPU-2"}]
        host.nvidia_smi(rows, capture("nvidia-smi/h100-mig-list.txt") + "GPU 1: NVIDIA H100 (UUID: GPU-2)")
        assert [(gpu.id[:12], gpu.memory_gb, gpu.partition) for gpu in host.detect()] == [
            ("MIG-00000000", 40, "3g.40gb"),
            ("MIG-00000001", 20, "2g.20gb"),
            ("MIG-00000002", 10, "1g.10gb"),
            ("MIG-00000003", 10, "1g.10gb"),
            ("GPU-2", 80, None),
        ]

    def test_mig_without_instances_is_an_error(self, host):
        host.nvidia_smi([captured_row("h100-mig")])
        with pytest.raises(ProbeError, match="lists no instance"):
            host.detect()

    def test_synthetic_wsl_has_the_tool_off_path(self, host):
        host.write("dev/dxg")
        assert host.detect() == []
        host.nvidia_smi([synthetic_row()], folder="usr/lib/wsl/lib", evidence="dev/dxg")
        assert kinds(host.detect()) == [("T4", 16)]

    def test_synthetic_driver_whose_nodes_are_not_made_yet(self, host):
        host.nvidia_smi([synthetic_row()], evidence="proc/driver/nvidia/version")
        assert kinds(host.detect()) == [("T4", 16)]

    @pytest.mark.parametrize(
        ("script", "reason"),
        [
            ("echo Driver/library version mismatch; exit 18", "code 18 .*version mismatch"),
            ("true", "printed nothing"),
            ("echo 'GPU-1, T4, 15360, [N/A], 7.5'; echo 'GPU is lost'", "GPU is lost"),
        ],
    )
    def test_synthetic_failure_says_why(self, host, script, reason):
        host.write("dev/nvidiactl")
        host.tool("bin/nvidia-smi", script)
        with pytest.raises(ProbeError, match=reason):
            host.detect()

    def test_synthetic_hanging_tool_is_given_up_on(self, host):
        host.write("dev/nvidiactl")
        host.tool("bin/nvidia-smi", f"{SLEEP} 60")
        with pytest.raises(ProbeError, match="no answer in"):
            host.detect(timeout_seconds=0.2)


class TestSyntheticMixedHosts:
    def test_integrated_graphics_beside_an_nvidia_card_are_left_out(self, host):
        host.synthetic_integrated_node(1)
        host.nvidia_smi([synthetic_row()])
        assert kinds(host.detect()) == [("T4", 16)]

    def test_integrated_graphics_that_are_left_out_still_take_an_index(self, host):
        host.synthetic_integrated_node(1)
        host.synthetic_node(2)
        gpus = host.detect()
        assert kinds(gpus) == [("MI300X", 192)]
        assert process_env(gpus, gpus)["ROCR_VISIBLE_DEVICES"] == "1"

    def test_one_vendors_failure_does_not_stop_the_others_probe(self, host):
        host.write("dev/kfd")
        host.nvidia_smi([synthetic_row()])
        with pytest.raises(ProbeError, match="AMD GPUs: /dev/kfd exists") as raised:
            host.detect()
        assert kinds(raised.value.found) == [("T4", 16)]

    def test_every_failure_is_reported(self, host):
        host.write("dev/kfd")
        host.write("dev/nvidiactl")
        with pytest.raises(ProbeError, match=r"install amd-smi.\n.*nvidia-smi is not on PATH"):
            host.detect()


AMD = [
    Gpu(f"0000:0{n}:00.0", "amd", "MI300X", 192, f"/dev/dri/renderD{128 + 8 * n}", selector=str(n))
    for n in range(3)
]
NVIDIA = [Gpu(f"GPU-{n}", "nvidia", "H100", 80) for n in range(2)]
MIG = [Gpu("MIG-0", "nvidia", "H100", 40, partition="3g.40gb")]


class TestHandingOut:
    def test_a_container_gets_exactly_its_amd_nodes_and_their_groups(self, host):
        nodes = [host.write("dev/kfd"), host.write("dev/dri/renderD136")]
        if os.geteuid() == 0:
            os.chown(nodes[1], -1, 993)
        assert docker_access([AMD[1]], host.root) == DockerAccess(
            devices=["/dev/kfd", "/dev/dri/renderD136"],
            group_ids=sorted({node.stat().st_gid for node in nodes}),
            security_options=["seccomp=unconfined"],
        )

    def test_a_container_gets_nvidia_gpus_by_uuid(self):
        assert docker_access(NVIDIA) == DockerAccess(nvidia_ids=["GPU-0", "GPU-1"])

    def test_a_container_without_gpus_gets_nothing(self):
        assert docker_access([]) == DockerAccess()

    @pytest.mark.parametrize(
        ("claimed", "all_gpus", "rocr", "hip", "cuda"),
        [
            (AMD[1:], AMD, "1,2", "0,1", None),
            (NVIDIA[1:], NVIDIA, None, None, "GPU-1"),
            (AMD[2:], AMD + NVIDIA, "2", "0", ""),
            (NVIDIA, AMD + NVIDIA, "", "", "0,1"),
            (MIG, MIG, None, None, "MIG-0"),
            ([], AMD, "", "", ""),
            ([], [], "", "", ""),
        ],
    )
    def test_a_process_sees_only_its_gpus(self, claimed, all_gpus, rocr, hip, cuda):
        others = None if claimed else ""
        assert process_env(claimed, all_gpus) == {
            "TT_VISIBLE_DEVICES": others,
            "TPU_VISIBLE_CHIPS": others,
            "ROCR_VISIBLE_DEVICES": rocr,
            "HIP_VISIBLE_DEVICES": hip,
            "CUDA_VISIBLE_DEVICES": cuda,
            "GPU_DEVICE_ORDINAL": None,
        }

    def test_a_whole_amd_card_is_selected_by_its_unique_id(self, host):
        host.captured_topology("mi210-8gpu")
        gpus = host.detect()
        assert process_env([gpus[1]], gpus)["ROCR_VISIBLE_DEVICES"] == "GPU-a000000000000002"
