import pytest

from isotrain import InputError, Layout

pytestmark = pytest.mark.quick


def test_text_round_trips():
    layout = Layout.parse(" DP=2, zero=3 ,tp=8,tp-mode=2.5D,depth=2,pp=2,schedule=zero_bubble,")
    assert layout == Layout(
        dp=2, zero=3, tp=8, tp_mode="2.5d", depth=2, pp=2, schedule="zero-bubble"
    )
    assert Layout.parse(str(layout)) == layout
    assert (layout.processes, layout.tp_grid) == (32, (2, 2, 2))
    assert str(Layout.parse("Auto")) == "auto"


def test_dp_is_what_is_left():
    assert Layout.parse("tp=2,sp=true,pp=2").resolve(12).dp == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("zer0=1", "Did you mean 'zero'"),
        ("tp=3", "Launch with -n 3 or 6, or make tp × cp × pp one of 1, 2, 4"),
        ("dp=2", "Launch with -n 2, or leave dp out"),
        ("zero=4", "0, 1, 2 and 3"),
        ("micro=0", "1 or more"),
        ("tp=two", "whole number"),
        ("dp=2 tp=2", "with commas"),
        ("tp=2,tp=4", "twice"),
        ("pp=2,schedule=1fb1", "Did you mean '1f1b'"),
        ("schedule=gpipe", "needs a pipeline"),
        ("tp=2,tp_mode=2d", "Use tp=4 or tp=9"),
        ("sp=true", "needs tp"),
        ("tp=4,depth=2", "belongs to tp_mode=2.5d"),
        ("replicas=3", "does not divide dp=4"),
        ("replicas=2,zero=0", "no effect"),
    ],
)
def test_a_bad_layout_is_refused_with_the_fix(text, message):
    with pytest.raises(InputError, match=message):
        Layout.parse(text).resolve(4)
