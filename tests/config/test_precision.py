import pytest

from isotrain import InputError, Precision

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("no", Precision()),
        ("None", Precision("fp32")),
        (" BF16 ", Precision("bf16")),
        ("bfloat16, weights = HALF,", Precision("bf16", weights="half")),
        ("fp8,deny=*.Head,deny=softmax", Precision("fp8", deny=("*.Head", "softmax"))),
        ("fp16,initial-scale=1e3", Precision("fp16", initial_scale=1000.0)),
        ("fp16,backoff_factor=0.123456789", Precision("fp16", backoff_factor=0.123456789)),
        (
            {"dtype": "fp16", "hysteresis": "2", "allow": ["exp", "v1.0"], "deny": "norm"},
            Precision("fp16", hysteresis=2, allow=("exp", "v1.0"), deny=("norm",)),
        ),
    ],
)
def test_parse_and_round_trip(given, expected):
    assert Precision.parse(given) == expected
    assert Precision.parse(str(expected)) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("bf61", "Did you mean 'bf16'"),
        ("bf16,wieghts=half", "Did you mean 'weights'"),
        ("bf16,deny=a,b", "repeat allow or deny"),
        ("bf16,allow=exp,deny=exp", "'exp' is in both"),
        ("bf16,initial_scale=65536", "bf16 has none"),
        ("fp32,weights=half", "no effect in fp32"),
        ("fp16,hysteresis=1.5", "whole number"),
        ("fp16,hysteresis=1,hysteresis=2", "twice"),
        ("fp16,initial_scale=nan", "above 0"),
        ("fp16,backoff_factor=1", "below 1"),
        ("fp16,max_scale=8", "lies outside"),
        (16, "not 16"),
    ],
)
def test_bad_precision_names_the_cause(given, message):
    with pytest.raises(InputError, match=message):
        Precision.parse(given)
