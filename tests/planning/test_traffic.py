"""Reading collectives out of a compiled program."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec

from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.distributed.topology import read_topology
from swe17_jax.planning import hlo
from swe17_jax.planning.traffic import Collective, bytes_by_kind, compiled_collectives


def test_a_collective_counts_once_for_each_trip_of_the_loops_around_it():
    def inner(x, _):
        return jnp.sin(jax.lax.psum(x, "tensor")), None

    def outer(x, _):
        x = jax.lax.scan(inner, x, length=5)[0]
        return jnp.cos(jax.lax.all_gather(x, "fsdp")).sum(0), None

    def local(x):
        return jax.lax.all_to_all(jax.lax.scan(outer, x, length=3)[0], "fsdp", 0, 0, tiled=True)

    place = PartitionSpec(("fsdp", "tensor"))
    with jax.set_mesh(make_mesh(tensor=2)):
        function = jax.jit(jax.shard_map(local, in_specs=place, out_specs=place, check_vma=False))
        text = function.lower(jnp.zeros(8 * 100)).compile().as_text()
    found = bytes_by_kind(compiled_collectives(hlo.instructions(text), read_topology("h100:8")))
    assert found == {"all-reduce": 15 * 400, "all-gather": 3 * 3 * 400, "all-to-all": 300}


@pytest.mark.parametrize(
    ("groups", "first"),
    [
        ("replica_groups={{0,2},{1,3}}", [0, 2]),
        ("replica_groups={}", list(range(16))),
        ("replica_groups=[8,2]<=[16]", [0, 1]),
        ("replica_groups=[4,4]<=[4,4]T(1,0)", [0, 4, 8, 12]),
        ("replica_groups=mesh['axis_0'=4,'axis_1'=2,'axis_2'=2] {'axis_0'}", [0, 4, 8, 12]),
        ("replica_groups=mesh['a'=4,'b'=2,'c'=2] {'b','c'}", [0, 1, 2, 3]),
        ("replica_groups=mesh['a'=8,'b'=2] {'a':(2)2}", [0, 4]),
        ("replica_groups=mesh['a'=8,'b'=2], device_ids=([2,8]T(1,0)) {'b'}", [0, 8]),
        ("source_target_pairs={{0,8},{8,0}}", [0, 8]),
    ],
)
def test_each_way_that_xla_writes_a_group(groups, first):
    instruction = hlo.Instruction(
        "all-gather", [], [], f", channel_id=1, {groups}, dimensions={{0}}", (), False
    )
    assert hlo.first_group(instruction, 16) == first


def test_a_collective_that_leaves_its_machine_goes_at_the_networks_speed():
    chip = read_topology("h100:16").chip
    assert Collective("all-gather", 450e9, 8, 8).seconds(chip) == 7
    assert Collective("all-gather", 50e9, 2, 1).seconds(chip) == 1
    assert Collective("all-gather", 400e9, 16, 8).seconds(chip) == 15
    assert Collective("all-to-all", 100e9, 16, 8).seconds(chip) == 1
