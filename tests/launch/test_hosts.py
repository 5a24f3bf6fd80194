import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import UserError
from megatrain.launch.hosts import Host, parse_hosts, read_hostsfile
from megatrain.launch.selection import select


def parse(*lines):
    return parse_hosts(lines, "hostsfile h", default_slots=8)


def nodes(*slots, numbers=None):
    return [(f"node-{n}.example", s) for n, s in zip(numbers or range(1, 99), slots, strict=False)]


SAMPLES = {
    "bare_addresses_comments_crlf": [(f"192.0.2.{n}", 8) for n in (1, 2, 3, 4)],
    "bare_hosts_blank_lines": nodes(*[8] * 19),
    "max_slots": nodes(1, 1),
    "max_slots_hyphen": nodes(2, 1),
    "mpich_colon": [(f"192.0.2.{n}", 8) for n in (1, 2, 3, 4)],
    "odd_command_line": "line 1",
    "odd_slots_without_host": "line 2",
    "odd_stray_dot": "line 5",
    "port_max_slots": nodes(20, 20),
    "repeated_hosts": nodes(2, 2),
    "slots_commented_out_host": [("192.0.2.2", 2), ("192.0.2.3", 2)],
    "slots_crlf": nodes(12),
    "slots_inline_comments": nodes(*[4] * 14, numbers=[n for n in range(1, 16) if n != 6]),
    "slots_uneven": nodes(8, 2, 4, 1),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_hostsfiles_from_the_field(shared, name):
    path = shared / "data" / "configs" / "hostfiles" / f"{name}.txt"
    if name.startswith("odd_"):
        with pytest.raises(UserError, match=f"{name}.txt, {SAMPLES[name]}:"):
            read_hostsfile(path, 8)
    else:
        hosts = read_hostsfile(path, 8)
        assert [(host.name, len(host.devices)) for host in hosts] == SAMPLES[name]
        assert {host.port for host in hosts} == {10022 if name.startswith("port") else None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_d1_comments_tabs_crlf_users_and_repeats(tmp_path, encoding):
    text = "# naïve\r\n\r\na\tslots=2 # two\r\n  me@b   slots = 1\r\nA slots=1\r\n"
    (tmp_path / "h").write_bytes(text.encode(encoding))
    assert read_hostsfile(tmp_path / "h", 8) == [Host("a", (0, 1, 2)), Host("b", (0,), "me")]


@pytest.mark.parametrize(
    ("lines", "hosts"),
    [
        (["a"], [Host("a", tuple(range(8)))]),
        (["a", "a", "a"], [Host("a", (0, 1, 2))]),
        (["a slots=3,"], [Host("a", (3,))]),
        (["a slots=3, 1 port=22"], [Host("a", (3, 1), port=22)]),
        (["a slots=1,", "a slots=2"], [Host("a", (1, 0, 2))]),
        (["a:1 port=1", "a:1 port=2"], [Host("a", (0,), port=1), Host("a", (0,), port=2)]),
        (["n[08-10,7]:1"], [Host(name, (0,)) for name in ("n08", "n09", "n10", "n7")]),
        (["r[1-2]n[1-1].x,b slots=1"], [Host(n, (0,)) for n in ("r1n1.x", "r2n1.x", "b")]),
        (["2001:db8::1 slots=1"], [Host("2001:db8::1", (0,))]),
        (["me@[fe80::1%eth0]:2"], [Host("fe80::1%eth0", (0, 1), "me")]),
    ],
)
def test_spellings(lines, hosts):
    assert parse(*lines) == hosts


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("b slot=2", "Did you mean slots=2"),
        ("b slots=0", "put # before it"),
        ("b slots=two", "takes a number"),
        ("b slots=1,1", "listed twice"),
        ("b slots=4 max_slots=2", "more than max_slots"),
        ("b:2 slots=2", "given twice"),
        ("b port=70000", "65535"),
        ("b 4", "node1 slots=8"),
        ("you@a", "the user me"),
        ("-v", "not a host's name"),
        ("b;c", "not a host's name"),
        ("n[4-1]", "rising range"),
        ("n[1-4", "not a host's name"),
        ("n[1-999999999][1-999999999]", "limit of 65,536 hosts"),
        ("n[1-60000] slots=1000", "limit of 1,048,576 slots"),
    ],
)
def test_d1_a_mistake_names_its_line(line, words):
    with pytest.raises(UserError, match=f"hostsfile h, line 3: .*{words}"):
        parse("me@a", "", line)


def test_a_file_without_hosts_is_refused():
    with pytest.raises(UserError, match="lists no host"):
        parse("# a slots=1", "")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"ab01:@[]-,=#%. \t٣", "slots=", "port=", "::1"])).map("".join))
def test_any_line_gives_hosts_or_a_clear_error(line):
    try:
        hosts = parse(line)
    except UserError as error:
        assert "hostsfile h" in str(error)
    else:
        assert all(host.devices and not host.name.startswith("-") for host in hosts)


@pytest.mark.parametrize(
    ("include", "exclude", "left"),
    [
        (["n3,n1"], [], {"n1": (0, 1), "n3": (0, 1)}),
        (["n1@n2:1"], [], {"n1": (0, 1), "n2": (1,)}),
        ([], ["n[1-2]", "N3:0"], {"n3": (1,)}),
        (["n[1-2]"], ["n2:0,1"], {"n1": (0, 1)}),
    ],
)
def test_include_and_exclude(include, exclude, left):
    hosts = select(parse("n[1-3] slots=2"), include, exclude)
    assert [(host.name, host.devices) for host in hosts] == list(left.items())


@pytest.mark.parametrize(
    ("exclude", "words"),
    [
        ("nod1", "Did you mean node1"),
        ("node1:2", r"only the devices \[0, 1\]"),
        ("node1", "no slot"),
    ],
)
def test_a_wrong_selection_is_refused(exclude, words):
    with pytest.raises(UserError, match=words):
        select(parse("node1:2"), [], [exclude])
