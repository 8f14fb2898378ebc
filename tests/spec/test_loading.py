"""`extends`, `--set`, named parts and the messages for files that are wrong."""

import pytest

from fabricsim.spec import presets
from fabricsim.spec.base import validate
from fabricsim.spec.document import RangedSource, dotted, leaves
from fabricsim.spec.errors import InputError
from fabricsim.spec.resolve import override, resolve
from fabricsim.spec.scenario import load_scenario, load_system
from fabricsim.spec.schema import FILES
from fabricsim.study.parameters import parameters_of

PLAIN = """\
gpus: 4
fabric:
  link:
    rate: 800 Gb/s
    latency: 200 ns
  framing: {overhead: 64 B, max_payload: 4096 B}
"""


def fabric_of(source, **changes):
    return load_system(source, {key.replace("__", "."): value for key, value in changes.items()}).topology.fabric


def test_extends_merges_key_by_key_from_the_file_s_own_folder(write):
    write("site/base.yaml", "extends: sue-256\nfabric: {switch: {latency: 400 ns}}")
    fabric = fabric_of(write("site/racks/mine.yaml", "extends: ../base.yaml\nfabric: {link: {rate: 400 Gb/s}}"))
    assert (fabric.switch.latency_ps, fabric.link.rate_Bps, fabric.link.latency_ps) == (400_000, 50e9, 65_000)


def test_a_change_of_kind_keeps_only_the_keys_that_still_apply():
    fabric = fabric_of(
        "roce-256", fabric__flow_control="credit", fabric__layout="{kind: leaf-spine, gpus_per_leaf: 16}"
    )
    assert (fabric.flow_control.kind, fabric.layout.planes) == ("credit", 18)


def test_frame_loss_replaces_an_inherited_bit_error_rate():
    link = fabric_of("sue-256", fabric__link__frame_loss="1e-9").link
    assert (link.frame_loss, link.ber) == (1e-9, None)


def test_a_whole_framing_replaces_a_named_one_and_one_key_changes_it():
    whole = fabric_of("sue-256", fabric__framing={"overhead": "64 B", "max_payload": "1 KiB"}).framing
    assert (whole.packet_overhead_bytes, whole.command_bytes) == (64, 0)
    changed = fabric_of("sue-256", fabric__framing__fields__afh="6 B").framing
    assert (changed.packet_overhead_bytes, changed.command_bytes) == (44, 12)


def test_a_framing_s_fields_may_have_any_names():
    fields = {"transport": "8 B", "fabric": "4 B", "file": "2 B"}
    assert fabric_of("sue-256", fabric__framing__fields=fields).framing.packet_overhead_bytes == 14


def test_a_file_of_flows_replaces_a_pattern_and_its_size(write):
    flows = write("flows.csv", "src,dst,size\n0,1,1 KiB\n")
    assert load_scenario("sue-72", "pair", {"file": flows}).workload.size_bytes is None
    with pytest.raises(InputError, match="size: goes with a `pattern`"):
        load_scenario("sue-72", "pair", {"file": flows, "size": "2 KiB"})


def test_set_reaches_into_shorthands_and_lists(write):
    assert fabric_of("sue-256", fabric__flow_control__credits="64 KiB").flow_control.credits_bytes == 65536
    assert not fabric_of("sue-256", fabric__link_retry="off").link_retry.enabled
    faulty = write("faulty.yaml", PLAIN + "faults: [{plane: 0, at: 1 us}, {plane: 0, at: 2 us}]")
    assert [fault.at_ps for fault in load_system(faulty, {"faults.1.at": "5 us"}).topology.faults] == [10**6, 5 * 10**6]


def test_choices_may_be_in_any_letter_case(write):
    fabric = fabric_of(write("t.yaml", PLAIN), fabric__routing="ECMP", fabric__endpoint__access="Store")
    assert (fabric.routing, fabric.transport.kind, fabric.endpoint.access) == ("ecmp", "go-back-n", "store")


def test_set_goes_to_the_file_that_has_the_key():
    scenario = load_scenario("sue-256", "incast", {"gpus": 8, "size": "2 KiB"})
    assert (scenario.topology.gpus, scenario.workload.size_bytes) == (8, 2048)


def test_a_topology_may_name_its_workload(write):
    write("jobs/job.yaml", "kind: traffic\npattern: pair\nsize: 3 B")
    assert load_scenario(write("all.yaml", PLAIN + "workload: jobs/job.yaml"), None).workload.size_bytes == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("latency", "latncy", "t.yaml:5: fabric.link.latncy: unknown key; did you mean 'latency'?"),
        ("rate", "rat", "t.yaml:4: fabric.link.rat: unknown key; did you mean 'rate'?"),
        ("200 ns", "200", "t.yaml:5: fabric.link.latency: 200 has no unit; write it as in '200 ns'"),
        ("    rate: 800 Gb/s\n", "", "t.yaml:3: fabric.link.rate: missing"),
        ("gpus: 4", "gpus: 0", "t.yaml:1: gpus: must be greater than or equal to 1"),
        ("gpus: 4", "gpus: 4\ngpus: 8", "t.yaml:2: gpus: duplicate key, first given on line 1"),
        ("gpus: 4", "gpus: 16\ndomain: 8", "t.yaml:1: gpus: 16 GPUs span domains of 8; add `scale_out:`"),
        ("gpus: 4", "extends: t.yaml", "t.yaml:1: extends: 't.yaml' leads back to this file"),
        ("gpus: 4", "extends: sue256", "t.yaml:1: extends: no file or topology preset is named 'sue256'; did you"),
        ("gpus: 4", "format: 2", "t.yaml:1: format: this release reads format 1, not 2"),
        ("  framing", "  flow_control: credits\n  framing", "t.yaml:6: fabric.flow_control.kind: 'credits' is not"),
        ("  framing", "  transport: {kind: go-back-n, timout: 1 ms}\n  framing", "transport.timout: unknown key; did"),
        ("  framing", "\tframing", "t.yaml:6: not valid YAML"),
        ("200 ns", "!!python/object/apply:os.getcwd ''", "t.yaml:5: fabric.link.latency: the tag"),
    ],
)
def test_a_wrong_file_gives_file_line_key_and_fix(write, old, new, message):
    with pytest.raises(InputError) as error:
        load_system(write("t.yaml", PLAIN.replace(old, new)))
    assert message in str(error.value)


def test_an_error_in_an_extended_file_names_that_file(write):
    write("base.yaml", PLAIN.replace("200 ns", "fast"))
    with pytest.raises(InputError, match=r"base\.yaml:5: fabric\.link\.latency"):
        load_system(write("child.yaml", "extends: base.yaml\ngpus: 8"))


def test_a_changed_value_no_longer_claims_the_preset_s_source():
    key = ("fabric", "switch", "latency")
    assert load_system("sue-256").document.sources[key].startswith("published")
    assert key not in load_system("sue-256", {"fabric.switch.latency": "1 us"}).document.sources


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in ("topology", "network", "framing", "accelerator") for name in presets.preset_names(kind)],
)
def test_every_number_in_a_preset_says_where_it_comes_from(kind, name):
    document = resolve(kind, name)
    numbers = [key for key, value in leaves(document.data) if str(value).lstrip("[")[0].isdigit()]
    statuses = ("measured:", "published:", "fitted:", "assumed:")
    assert [key for key in numbers if not document.sources.get(key, "").startswith(statuses)] == []


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in ("topology", "network", "framing", "library") for name in presets.preset_names(kind)],
)
def test_every_assumed_quantity_has_a_range_that_holds_it_and_loads(kind, name):
    def parameters(key=None, value=None):
        document = resolve(kind, name)
        if key:
            override(document, key, value)
        if kind == "network":
            document.data.pop("name")
        return parameters_of(validate(FILES[kind][0], document)), document

    found, document = parameters()
    for key, source in ((dotted(key), source) for key, source in document.sources.items()):
        own = found.get(key)
        # Counts are the design that is being studied, and an example's values are for its reader to replace.
        if own and own.value and source.startswith("assumed") and not own.is_count and "example" not in source:
            assert isinstance(source, RangedSource), key
            low, high = (parameters(key, end)[0][key].value for end in source.range)
            assert low <= own.value <= high, key
            assert low < high, key


def test_a_changed_value_loses_its_range_and_a_range_needs_its_key():
    key = ("fabric", "transport", "timeout")
    assert load_system("sue-72").document.sources[key].range == ["4 us", "8.4 ms"]
    assert key not in load_system("sue-72", {dotted(key): "1 ms"}).document.sources
    with pytest.raises(
        InputError, match=r"ranges.fabric.link.latncy: this file and those that it extends give no such key"
    ):
        load_system({"extends": "sue-72", "ranges": {"fabric.link.latncy": ["1 ns", "2 ns"]}})


def test_the_study_presets_differ_only_in_their_fabric_s_design():
    names = ("roce-256", "sue-256", "ualink-256", "uec-256", "nvlink-256")
    topologies = [load_system(name).topology for name in names]
    held = {(t.gpus, t.accelerator.name, t.fabric.layout.planes, t.fabric.link) for t in topologies}
    assert len(held) == 1
    assert [t.fabric.switch.reduction for t in topologies] == [False, True, True, False, True]
    assert [t.fabric.endpoint.access for t in topologies] == ["dma", "store", "store", "dma", "store"]
