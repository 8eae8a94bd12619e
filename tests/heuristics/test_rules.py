import dataclasses
import types

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from inductor_xpu_norm import heuristics
from inductor_xpu_norm.heuristics import (
    PROFILES,
    STRATEGIES,
    LaunchConfig,
    Problem,
    candidates,
    plan,
    planner,
    reasons,
    rules,
)
from inductor_xpu_norm.heuristics.lanes import elements_per_lane, layout
from inductor_xpu_norm.heuristics.registers import fits, registers_needed, shared_bytes_needed

MAX, B580, A770, H100 = (PROFILES[name] for name in ("max-1550", "arc-b580", "arc-a770", "h100"))
PR_2282 = [(128 * 197, 384), (64 * 784, 256), (64 * 28 * 28, 256), (256 * 197, 256), (128 * 196, 384)]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)
profiles = st.sampled_from(list(PROFILES.values()))
sizes = st.integers(0, 20).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


def backward(rows, width, itemsize=2):
    return Problem.backward("layer_norm", rows, width, itemsize)


@st.composite
def problems(draw):
    make = draw(st.sampled_from([Problem.forward, Problem.backward]))
    problem = make(
        draw(st.sampled_from(["layer_norm", "rms_norm"])),
        draw(sizes),
        7 + draw(sizes),
        draw(st.sampled_from([2, 4])),
    )
    return dataclasses.replace(
        problem,
        loads=problem.loads + draw(st.sampled_from([(), (), (1,), (4, 4, 2)])),
        live_values=problem.live_values + draw(st.sampled_from([0, 0, 3, 12])),
        column_sums=problem.column_sums and draw(st.integers(1, 6)),
        transposed_bytes=draw(st.sampled_from([0, 0, 0, 2, problem.element_bytes])),
        dynamic_rows=draw(st.booleans()),
        dynamic_width=draw(st.sampled_from([False, False, False, True])),
    )


@st.composite
def images(draw):
    groups, size = draw(st.sampled_from([1, 4, 32])), st.integers(2, 300)
    shape = draw(st.integers(1, 64)), groups * draw(st.integers(1, 80)), draw(size), draw(size) + 2
    op = draw(st.sampled_from(["group_norm", "instance_norm", "batch_norm"]))
    problem = Problem.of_image(
        op, shape, draw(st.sampled_from([2, 4])), groups, draw(st.booleans()), draw(st.booleans())
    )
    is_symbolic = draw(st.booleans())
    return dataclasses.replace(problem, dynamic_rows=is_symbolic, dynamic_width=is_symbolic)


@seeded
@given(profiles, problems() | images(), st.sampled_from([None, 1, 8]))
def test_every_problem_gets_a_plan_that_the_device_can_launch(profile, problem, length):
    assume(profile is not A770 or problem.live_values < 12)  # its registers may be too few, and then stock compiles it
    chosen = plan(profile, problem, length)
    assert chosen.tiles * chosen.tile_width >= problem.width
    assert 1 <= len(chosen.configs) <= (length or profile.shortlist)
    assert chosen.warp_size in profile.warp_sizes
    assert bool(chosen.sum_stages) == bool(problem.column_sums) == bool(chosen.finishing)
    for config in chosen.configs:
        assert config.num_warps * chosen.warp_size <= profile.max_group_size
        assert fits(chosen.registers, config, registers_needed(profile, problem, chosen, config))
        assert shared_bytes_needed(problem, chosen, config) < profile.shared_bytes
        assert elements_per_lane(chosen, config) >= 1, "lanes that repeat an element would race an in-place store"
        assert config.rows >= problem.group_rows or not chosen.strategy.holds_groups


@settings(seeded, max_examples=30)
@given(profiles, problems() | images())
def test_a_reason_is_given_for_each_choice_and_no_rival_was_better(profile, problem):
    assume(candidates(profile, problem))
    given_reasons = reasons(profile, problem, plan(profile, problem))
    assert all(given_reasons.values()) and " is -" not in str(given_reasons)


def test_strategies_compete_on_cost():
    problem = Problem.forward("rms_norm", 64, 16384, 2)
    assert {each.strategy.name for each in candidates(H100, problem)} == {"resident", "looped", "split"}
    slow_launches = dataclasses.replace(H100, costs=dataclasses.replace(H100.costs, launch=50))
    slow_cores = dataclasses.replace(H100, costs=dataclasses.replace(H100.costs, launch=0.01, op=0.05))
    assert plan(slow_launches, problem).strategy.name != "split" == plan(slow_cores, problem).strategy.name
    assert "split is" in reasons(slow_launches, problem, plan(slow_launches, problem))["strategy"]


def test_a_rule_that_decides_is_the_reason():
    problem = backward(1000, 256)
    free = dataclasses.replace(H100.costs, barrier=0, waiting_warp=0, shuffle=0, serial_shuffle=0, serial_op=1)
    profile = dataclasses.replace(H100, costs=free)
    assert "ruled out, since a narrow row must stay in one warp" in str(
        reasons(profile, problem, plan(profile, problem))
    )


def test_a_wide_channels_first_norm_fills_the_device():
    problem = dataclasses.replace(Problem.forward("rms_norm", 256, 16384, 2), transposed_bytes=4)
    assert heuristics.described(H100, problem, plan(H100, problem))["programs"] >= 0.9 * H100.cores


@pytest.mark.parametrize("width", [96, 768, 40000])
@pytest.mark.parametrize("make", [Problem.forward, Problem.backward])
def test_a_batch_invariant_plan_adds_in_the_same_order_for_any_rows(make, width):
    plans = [
        plan(B580, dataclasses.replace(make("rms_norm", rows, width, 2), batch_invariant=True))
        for rows in (1, 300, 10**6)
    ]
    assert len({(each.strategy, each.tile_width, each.configs, each.warp_size, each.chunks) for each in plans}) == 1


def test_the_work_group_size_bounds_the_warps():
    assert rules.warp_counts(MAX, 32)[-1] == 32 and rules.warp_counts(MAX, 16)[-1] == 64
    small = dataclasses.replace(MAX, max_group_size=256)
    wide = plan(small, backward(4096, 16384))
    assert wide.configs[0].num_warps * wide.warp_size <= 256
    assert candidates(MAX, backward(4096, 16384), "resident") and not candidates(
        small, backward(4096, 16384), "resident"
    )


@pytest.mark.parametrize(("width", "tiling"), [(384, (3, 128)), (1024, (1, 1024)), (1025, (9, 128)), (5120, (5, 1024))])
def test_tiles_cover_a_row_without_the_next_power_of_two(width, tiling):
    assert tiling in rules.column_tilings(width)
    assert all(width <= tiles * each < 1.5 * width for tiles, each in rules.column_tilings(width))


@pytest.mark.parametrize(
    ("name", "rows", "width"),
    [
        ("max-1550", 65536, 2048),
        ("max-1100", 57344, 1792),
        ("arc-b580", 20480, 640),
        ("arc-a770", 32768, 2047),
    ],
)
def test_the_upstream_gate_has_its_published_edges(name, rows, width):
    gate, profile = rules.upstream_picks_two_stages, PROFILES[name]
    assert gate(profile, rows + 1, width)
    assert not gate(profile, rows, width) and not gate(profile, rows + 1, width + 1)


@seeded
@given(profiles, st.integers(8193, 2**22), st.integers(8, 2048))
def test_wherever_upstream_picks_two_stages_so_do_we(profile, rows, width):
    rows = max(rows, 1024 * profile.cores + 1)
    width = min(width, 4 * profile.engines, 64 * profile.cores - 1)
    assert rules.upstream_picks_two_stages(profile, rows, width)
    assert plan(profile, backward(rows, width)).sum_stages == 2


@pytest.mark.parametrize("name", PROFILES)
def test_the_shapes_of_pr_2282_get_two_stages(name):
    assert {plan(PROFILES[name], backward(*shape)).name for shape in PR_2282} == {"two_stage"}


def test_the_strategy_flips_with_the_sub_slice_count_alone():
    profiles = [dataclasses.replace(MAX, cores=cores) for cores in (15, 16)]
    assert [plan(profile, backward(64, 768)).name for profile in profiles] == ["two_stage", "one_stage"]


@pytest.mark.parametrize("change", [{"dynamic_rows": True}, {"sums_need_row_pass": True}, {"segments": 2}])
def test_few_rows_still_get_two_stages_where_one_cannot_serve(change):
    assert plan(MAX, dataclasses.replace(backward(64, 768), **change)).sum_stages == 2


def test_warps_grow_with_the_live_tile():
    def fewest_lanes(problem):
        return min(each.configs[0].num_warps * each.warp_size for each in candidates(B580, problem, "resident"))

    narrow, wide = backward(65536, 1024), backward(65536, 4096)
    assert fewest_lanes(narrow) < fewest_lanes(wide) < fewest_lanes(dataclasses.replace(wide, live_values=16))


def test_the_large_register_file_is_asked_for_only_by_a_tile_that_needs_it():
    problem = backward(65536, 4096)
    plans = candidates(MAX, problem, "resident")
    assert {each.registers.large_grf for each in plans} == {False, True}
    for each in plans:
        small = each.registers.per_lane // (1 + each.registers.large_grf)
        assert each.registers.large_grf == (registers_needed(MAX, problem, each, each.configs[0]) > small)
    assert not plan(MAX, Problem.forward("rms_norm", 65536, 128, 2)).registers.large_grf


def test_the_model_charges_for_barriers():
    problem = backward(256, 512)
    base = dataclasses.replace(plan(H100, problem), tiles=1, tile_width=512, prefetch=False)
    within, across = LaunchConfig(1, 1), LaunchConfig(1, 16)
    assert [layout(problem, base, each).warps for each in (within, across)] == [1, 16]
    assert [base.strategy.work(H100, problem, base, each)[0].barriers > 0 for each in (within, across)] == [False, True]
    dearer = dataclasses.replace(H100, costs=dataclasses.replace(H100.costs, barrier=9))
    assert planner.microseconds(H100, problem, base, across) < planner.microseconds(dearer, problem, base, across)


@pytest.mark.parametrize("profile", [MAX, B580, A770], ids=lambda each: each.name)
def test_the_grid_is_bounded_by_the_device(profile):
    grids = [plan(profile, Problem.forward("layer_norm", rows, 256, 2)).programs for rows in (1, 2**20, 2**24)]
    assert grids[0] == 1 and grids[1] == grids[2] <= 2 * profile.engines * profile.warps_per_engine


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.parametrize("width", [24, 96, 127, 256])
def test_a_narrow_row_stays_in_one_warp(name, width):
    problem = backward(65536, width)
    chosen = plan(PROFILES[name], problem)
    assert layout(problem, chosen, chosen.configs[0]).warps == 1


def test_mixed_element_sizes_share_a_vector():
    assert plan(MAX, backward(65536, 384)).vector is None
    assert plan(MAX, dataclasses.replace(backward(65536, 384), loads=(2, 4))).vector == 4
    assert [plan(MAX, backward(65536, width)).vector for width in (100, 1025)] == [4, 1]


@pytest.mark.parametrize(("rows", "width", "is_split"), [(4, 2**18, True), (4, 4096, False), (9000, 32768, False)])
def test_few_enormous_rows_are_split(rows, width, is_split):
    assert (plan(H100, Problem.forward("rms_norm", rows, width, 2)).strategy is STRATEGIES["split"]) == is_split


def xpu(**changes):
    properties = {
        "name": "Intel(R) Graphics",
        "device_id": 0x0BD5,
        "architecture": 0x9900000000000000,  # SYCL's "unknown"
        "gpu_subslice_count": 56,
        "gpu_eu_count": 448,
        "sub_group_sizes": [16, 32],
        "local_mem_size": 2**17,
        "has_fp64": True,
        "max_work_group_size": 1024,
    }
    return heuristics.profile_from_xpu(types.SimpleNamespace(**properties | changes))


def test_counts_are_queried_even_for_a_known_device():
    assert (xpu().name, xpu().cores, xpu().cache_bytes) == ("max-1550", 56, MAX.cache_bytes)


def test_an_unknown_intel_gpu_gets_a_safe_profile():
    meteor_lake = xpu(device_id=1, gpu_subslice_count=8, gpu_eu_count=128, sub_group_sizes=[8, 16, 32], has_fp64=False)
    assert (meteor_lake.register_bytes, meteor_lake.warp_sizes, meteor_lake.has_fp64) == (32, (16, 32), False)
    assert xpu(device_id=1).register_bytes == 64
    assert plan(meteor_lake, backward(65536, 768)).programs <= meteor_lake.engines * 8


@pytest.mark.parametrize(
    ("architecture", "cores", "family", "bandwidth"),
    [
        (0x30F000700, 128, "pvc", 3276),
        (0x30DC00800, 8, "dg2", 140),
        (0x311C00400, 4, "mtl", 120),
        (0x500800000, 30, "bmg", 684),
        (0x501000400, 7, "lnl", 136),
        (0x780400100, 4, "ptl", 154),
    ],
)
def test_an_unlisted_intel_gpu_gets_its_family(architecture, cores, family, bandwidth):
    profile = xpu(device_id=1, architecture=architecture, gpu_subslice_count=cores, gpu_eu_count=8 * cores)
    assert (profile.architecture, profile.bandwidth_gbs) == (family, bandwidth)
    assert 2**17 * cores < profile.cache_bytes < 2**22 * cores


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(ValueError, match="The nearest is arc-a750"):
        heuristics.profile_named("Intel Arc A750E")


def test_an_unknown_nvidia_gpu_gets_a_profile_from_its_properties():
    properties = types.SimpleNamespace(
        name="Some GPU", major=8, minor=9, multi_processor_count=24, max_threads_per_multi_processor=1536,
        shared_memory_per_block_optin=101376, L2_cache_size=2**25, memory_clock_rate=8501000, memory_bus_width=128,
    )  # fmt: skip
    profile = heuristics.profile_from_cuda(properties)
    assert (profile.cores, profile.warps_per_engine, profile.architecture) == (24, 12, "sm_89")
    assert profile.bandwidth_gbs == 240
    assert plan(profile, backward(65536, 768)).programs % 24 == 0


def test_wide_rows_that_straddle_sectors_take_tall_steps():
    forward = dataclasses.replace(Problem.forward("layer_norm", 12544, 768, 2), alignment=4, transposed_stores=2)
    backward = dataclasses.replace(Problem.backward("rms_norm", 12089, 928, 2), alignment=1, transposed_stores=2)
    for problem, transposed, rows in ((forward, 2, 16), (forward, 4, 32), (backward, 6, 32)):
        assert plan(H100, dataclasses.replace(problem, transposed_bytes=transposed)).configs[0].rows >= rows


def test_few_symbolic_rows_get_a_shorter_step_than_many():
    few, many = (
        plan(H100, dataclasses.replace(Problem.forward("layer_norm", rows, 384, 4), dynamic_rows=True))
        for rows in (32, 4224)
    )
    assert few.configs[0].rows < many.configs[0].rows and few.strategy is many.strategy


def test_few_symbolic_rows_get_a_finishing_tile_for_few_partials():
    few, many = (plan(H100, dataclasses.replace(backward(rows, 4096), dynamic_rows=True)) for rows in (8, 40000))
    assert few.programs == many.programs and few.finishing.rows < many.finishing.rows


def test_a_loop_leaves_registers_for_the_early_loads_of_a_samples_scale():
    plain = Problem.forward("layer_norm", 528, 30440, 4)
    draft = dataclasses.replace(candidates(H100, plain, "looped")[0], unroll=4, prefetch=True)
    without, scaled = (
        draft.strategy.footprint(H100, each, draft) for each in (plain, dataclasses.replace(plain, sample_values=2))
    )
    assert scaled.kept_values >= without.kept_values + 2 * 7
