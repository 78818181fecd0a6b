"""Each row of a batch is what its message means alone, whatever else the decoder has seen."""

# ruff: noqa: SIM905

import base64
import json
import os
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from math import inf

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamsgd.formats.decoder import Decoder
from streamsgd.formats.format import MAX_MESSAGE_BYTES
from streamsgd.formats.json.reading import Json
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import MAX_FIELDS, MAX_NAME_LENGTH, MAX_NESTING, flatten
from streamsgd.formats.text import spelled
from tests.support.tables import SKIPPED, assert_same, meaning_of, rows_of

SEEDS = range(int(os.environ.get("STREAMSGD_TEST_SEEDS", 15)))
KEYS = r"""a b c a.b a.b.c ^a$ ^.*$ * é \u0061 \"q\" a:b {[ n schema payload column_0 literal \u0000
    \ud83d\ude00 d d.value d.scale value scale""".split()
KEYS += ["", " ", "a b"]
NUMBERS = """0 -0 -0.0 1 -7 1.0 2.50 1e2 1E+2 1e-7 1.5e-5 0.1 1e15 1e16 1e22 1e100 1e308 5e-324
    1e-999 1234 9007199254740991 9007199254740993 -9007199254740992 18446744073709551616
    562949953421312.25 -3.8994216918945312""".split()
STRINGS = r"""x n/a 1 -0 3.5 1234 true null NaN [] [1] {} é \u00e9 \n \\ \" \":null \":{ : :n }{
    \ud83d\ude00 \\ud800 \u0000 \/ AQ== /w== BNI= AQ AR== f/////////8= IAAAAAAAAQ==""".split()
OTHERS = """null null true false [] [1] {} [[],{"a":null}] ["]","\\""] [null,"n"]""".split()
RARE = r"""NaN Infinity -Infinity 1e999 [NaN] [1e999] [1,] [x] [1} [{]} [{"a"}] ["\ud800"] 01 1. tru
    nul None 'x' "\ud800" "\udc00" "\ud800\u0041" "\ud800x\udc00" "\x" "\u12" - 1,""".split()
RARE += ["1" * 50, "1" * 5000, '"a\tb"', '"a\nb"', "1 2", "[1] [2]", "true\0", "[1\n]", ""]
NOT_OBJECTS = [b"\xff\xfe", b'{"a":1', b"[1]", b"", b'{"a":1}{"a":2}', b'{"a":1}\n{"a":2}', b"3"]
NOT_OBJECTS += [b"{bad}", b" ", b"\n", b"null", b'{"a":"\xff"}', b'{"a":1},', b"{'a': 1}", b"{"]
DECIMAL = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
SCHEMAS = [
    None,
    {"fields": [{"field": "a", "type": "double"}]},
    {"fields": [{"field": "a", **DECIMAL}, {"field": "b", "fields": [{"field": "c", **DECIMAL}]}]},
    {"fields": [{"field": "d", "name": "io.debezium.data.VariableScaleDecimal"}]},
    {"fields": 3},
    "text",
]


class Topic:
    """Messages that mostly share a form, as the batch path needs, and stray from it at a rate."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.stray = self.random.choice([0.003, 0.03, 0.2])
        self.gap = self.random.choice(["", "", " ", "\n  ", "\r\n\t"])
        self.schemas = self.random.sample(SCHEMAS, self.random.choice([0, 0, 1, 2]))
        self.form = self.any_form(3)
        if self.schemas:
            self.form |= {"a": "base64", "d": {"scale": "scale", "value": "base64"}}
        if self.random.random() < 0.15:
            self.form |= {f"x{i}": "number" for i in range(40)}

    def strays(self):
        return self.random.random() < self.stray

    def any_form(self, depth):
        keys = self.random.sample(KEYS[:5] * 3 + KEYS, self.random.randint(0, 5))
        kinds = ["number", "number", "float", "string", "other"] + ["object"] * (depth > 0)
        chosen = {key: self.random.choice(kinds) for key in keys}
        return {k: self.any_form(depth - 1) if v == "object" else v for k, v in chosen.items()}

    def text(self, form):
        choice = self.random.choice
        if self.strays():
            form = choice(["number", "string", "other", "other", "rare", self.any_form(1)])
        if isinstance(form, dict):
            pairs = [pair for pair in form.items() if not self.strays()]
            if self.strays():
                pairs.append((choice([*form, choice(KEYS)]), choice(["number", "other"])))
                self.random.shuffle(pairs)
            before = self.gap * self.strays()
            members = [f'{self.gap}"{k}"{before}:{self.gap}{self.text(v)}' for k, v in pairs]
            return "{" + ",".join(members) + "}"
        if form == "float":
            return repr(self.random.gauss(0, 1) * 10 ** self.random.randint(-8, 8))
        if form == "base64":
            return f'"{base64.b64encode(self.random.randbytes(choice([1, 3, 7, 9]))).decode()}"'
        if form == "string":
            return f'"{choice(STRINGS)}{choice(["", "", choice(STRINGS)])}"'
        scales = ["0", "2", "2", "30", "-1"]
        return choice({"number": NUMBERS, "other": OTHERS, "rare": RARE, "scale": scales}[form])

    def message(self):
        text = self.text(self.form)
        if self.schemas and not self.strays():
            text = f'{{"schema":{json.dumps(self.random.choice(self.schemas))},"payload":{text}}}'
        value = text.encode()
        if self.strays():
            changed = [b"\xef\xbb\xbf" + value, b" " + value, value + b"\r\n", value + value, None]
            return self.random.choice([*changed, self.random.choice(NOT_OBJECTS)])
        return value

    def damaged(self):
        value = bytearray(self.message() or b"{}")
        for _ in range(self.random.choice([0, 0, 0, 1, 1, 3])):
            at = self.random.randrange(1, len(value) + 2)
            junk = self.random.choices(
                b'{}[]:,"\\\n\0 \x0cnNue0-.\xff', k=self.random.randint(0, 2)
            )
            value[at : at + self.random.choice([0, 1, 1, 10**6])] = junk
        return bytes(value)


def decoded(values, decoder=None):
    """The rows, once they are known to equal the meaning of each message."""
    rows = rows_of((decoder or Decoder()).decode(Messages.of(values)))
    for row, value in zip(rows, values, strict=True):
        assert_same(row, meaning_of(value, Json().fields), value)
    return rows


def among_others(value, other=b'{"a":1}'):
    return decoded([other] * 60 + [value] + [other] * 60)[60]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_row_depends_on_its_own_message_alone(seed):
    decoder = Decoder()
    for topic in (Topic(seed), Topic(-seed - 1)):
        for size in (100, 1, 7, 100):
            decoded([topic.message() for _ in range(size)], decoder)


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzzed_messages_harm_only_their_own_rows(seed):
    decoder, topic = Decoder(), Topic(seed)
    decoded([topic.message() for _ in range(30)], decoder)
    for size in (1, 2, 3, 5, 8, 100):
        decoded([topic.damaged() for _ in range(size)], decoder)


@pytest.mark.parametrize("usual", ["1", '"x"', '{"b":1}', "[1]"])
def test_any_one_odd_value_is_read_as_it_would_be_alone(usual):
    decoder, other = Decoder(), f'{{"a":{usual},"z":1}}'.encode()
    for odd in [*NUMBERS, *OTHERS, *RARE, *(f'"{text}"' for text in STRINGS)]:
        decoded([other] * 60 + [f'{{"a":{odd},"z":1}}'.encode()], decoder)


@pytest.mark.parametrize("value", NOT_OBJECTS)
def test_what_is_not_one_object_is_a_fault(value):
    assert among_others(value).startswith("the message ")


def test_values_mean_what_the_manual_says():
    value = b'{"a":{"b":true},"c":null,"d":NaN,"e":[1],"f":9007199254740993,"g":1,"g":2}'
    fields = {"a.b": "true", "e": "[]\x1f1", "f": "9007199254740993", "g": 2.0}
    assert among_others(value) == fields
    assert among_others(None) == among_others(b'{"schema":null,"payload":null}') == SKIPPED
    assert decoded([]) == []


def test_floats_keep_their_bits_also_when_spelled():
    generator = random.Random(0)
    numbers = [struct.unpack("d", generator.randbytes(8))[0] for _ in range(3000)]
    numbers = [n for n in numbers if n == n] + [1.5 * 10.0**power for power in range(-20, 25)]
    texts = [repr(n % 1e15) for n in numbers] + [f"{generator.random():.25f}" for _ in numbers]
    decoded([f'{{"a":{text}}}'.encode() for text in texts])
    words = spelled(pl.Series(numbers))
    assert [float(word) for word in words] == numbers
    assert spelled(pl.Series("*", [-0.0, None, 2.0])).to_list() == ["0", None, "2"]
    assert not words.str.contains(r"e|\.0$").any()


def test_a_bare_message_is_never_mistaken_for_a_wrapped_one_nor_the_reverse():
    bare = b'{"schema":{"v":1},"payload":{"a":1},"id":1}'
    assert among_others(b'{"payload":{"a":2},"schema":{"v":1}}', bare) == {"a": 2.0}
    assert among_others(bare, b'{"schema":{"v":1},"payload":{"a":2}}')["payload.a"] == 1.0


@pytest.mark.parametrize(
    ("written", "number"),
    [("BNI=", 12.34), ("/w==", -0.01), (1234, 1234.0), ("1234", -26588.24), (10**20, 1e20)],
)
def test_connect_decimals_are_read_by_their_schema(written, number):
    value, other = (
        json.dumps({"schema": SCHEMAS[2], "payload": {"a": a}}).encode() for a in (written, "AQ==")
    )
    assert among_others(value, other) == {"a": number}


@pytest.mark.parametrize("wrapper", [b"%b", b'{"schema":null,"payload":%b}'])
def test_the_limits_are_exact(wrapper):
    def sized(size):
        return b'{"a":"%b"}' % (b"x" * (size - len(wrapper % b'{"a":""}')))

    def nested(depth):
        return b'{"a":' * depth + b"1" + b"}" * depth

    def listed(depth):
        return b'{"a":%b}' % (b"[" * (depth - 1) + b"]" * (depth - 1))

    def wide(count):
        return json.dumps(dict.fromkeys(range(count), 1)).encode()

    def named(length):
        return b'{"a":{"%b":1}}' % (b"x" * (length - 2))

    limits = {
        named: MAX_NAME_LENGTH,
        sized: MAX_MESSAGE_BYTES,
        nested: MAX_NESTING,
        listed: MAX_NESTING,
        wide: MAX_FIELDS,
    }
    for make, limit in limits.items():
        within, beyond = decoded([wrapper % make(limit), wrapper % make(limit + 1)])
        assert isinstance(within, dict)
        assert f"more than {limit:,}" in beyond
    assert "depth" in among_others(wrapper % nested(100_000))


@pytest.mark.parametrize(
    "value",
    [
        b'{"a":1.5,"b":null,"at":"12:30","ok":true,"id":9007199254740993,"l":[{"x":1}],"e":{}}',
        b'{\n  "a" : 1,\n  "s": "\\ud83d\\ude00 \\": {"\n}\n',
        b'{"before":null,"after":{"a":1,"b":{"c":"x"}},"op":"c"}',
        b'\0\0\0\0\7{"id":1,"payload":{"a":1}}',
        json.dumps({"schema": SCHEMAS[2], "payload": {"a": "BNI=", "b": {"c": 1.5}}}).encode(),
        json.dumps(
            {"schema": SCHEMAS[3], "payload": {"d": {"scale": 1, "value": "AQ=="}}}
        ).encode(),
    ],
)
def test_usual_messages_are_read_by_the_loop_beside_a_bad_one(value):
    _, left = Json().read(Messages.of([b"{bad}"] + [value.removeprefix(b"\0\0\0\0\7")] * 100))
    assert left.tolist() == [0]


@pytest.mark.parametrize(
    "bad",
    [b"True", b"1,5", b"", b"1e999", b"1.2.3", b'"Z\xfcrich"', b'"\xb0C"', b'"a\tb"', b"[1,]"],
)
def test_a_slip_costs_only_its_own_message(bad):
    good = '{"a":1e-100,"b":"Zürich €","c":true,"d":2e+03,"e":NaN,"\\u00e9":1}'.encode()
    _, left = Json().read(Messages.of([good] * 100 + [b'{"a":%b,"d":1}' % bad]))
    assert left.tolist() == [100]


def test_messages_that_each_have_their_own_keys_are_read_by_the_loop():
    generator = random.Random(0)
    rows = [{f"k{k}": 1.5 for k in generator.sample(range(5000), 10)} for _ in range(3000)]
    values = [json.dumps(row).encode() for row in rows]
    table, left = Json().read(Messages.of(values))
    assert (len(left), len(table.values)) == (0, 30_000)
    assert decoded(values) == rows


_NUMBER = st.from_regex(r"-?[0-9]{1,20}(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)


@given(st.lists(_NUMBER))
def test_any_number_has_the_bits_that_orjson_gives_it(texts):
    decoded([f'{{"a":{text}}}'.encode() for text in texts])


@pytest.mark.parametrize("seed", SEEDS)
def test_decimals_around_the_limit_of_one_division_have_the_bits_of_python(seed):
    generator, texts = random.Random(seed), []
    for _ in range(500):
        digits = str(
            generator.choice([2**53 + generator.randint(-9, 9), generator.getrandbits(56)])
        )
        digits = "0" * generator.randint(0, 4) + digits
        point = 1 if digits[0] == "0" else generator.randint(1, len(digits) - 1)
        texts.append(f"{generator.choice(['', '-'])}{digits[:point]}.{digits[point:]}")
    rows = decoded([f'{{"a":{text}}}'.encode() for text in texts])
    assert [row["a"] for row in rows] == [float(text) for text in texts]


_KEYS = st.text('ab.é\\"', max_size=3)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=4),
    max_leaves=8,
)
_WRITTEN = st.tuples(st.dictionaries(_KEYS, _VALUES), st.sampled_from([None, 1]), st.booleans())


@given(st.lists(_WRITTEN))
def test_whatever_python_writes_means_what_it_meant_there(messages):
    values = [json.dumps(m, indent=i, ensure_ascii=a).encode() for m, i, a in messages]
    for row, (message, _, _) in zip(decoded(values), messages, strict=True):
        expected = flatten(message)
        infinite = {name: str(cell) for name, cell in expected.items() if cell in (inf, -inf)}
        assert_same(row, expected | infinite)


def test_threads_can_share_a_decoder():
    decoder = Decoder()
    batches = [[topic.message() for _ in range(50)] for topic in map(Topic, range(16))]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda values: decoded(values, decoder), batches))
