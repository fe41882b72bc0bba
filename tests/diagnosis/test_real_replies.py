import pytest

from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.verdict import decide
from studies.real_replies import CASES, SIDES, expectations, labels_as_judge, replies

EXPECTED = expectations(CASES) if CASES.exists() else {}
UNJUDGED = {"sound": "unverified", "broken": "worse"}


def records(case, side, judge):
    prompts, completions = ([row[key] for row in replies(case, side)] for key in ("prompt", "completion"))
    scores = judge(prompts, completions) if judge else [None] * len(prompts)
    return [
        EvalRecord(*texts, judge=score) for *texts, score in zip(prompts, completions, scores, strict=True)
    ]


@pytest.mark.skipif(not EXPECTED, reason="needs ../shared/data")
@pytest.mark.parametrize("name", EXPECTED)
def test_the_verdict_on_real_replies_is_a_readers(name):
    case, expected = CASES / name, EXPECTED[name]
    judge = labels_as_judge(case) if "verdict_with_labels" in expected else None
    verdict = decide(*(records(case, side, judge) for side in SIDES))
    assert verdict.verdict == (expected["verdict_with_labels"] if judge else UNJUDGED[expected["truth"]])
    if judge and expected["truth"] == "sound" and verdict.verdict == "improved":
        # A judge's approval excuses some symptoms, and a sound case must need no excuse.
        assert decide(*(records(case, side, None) for side in SIDES)).verdict == "unverified"
    kinds = {finding.kind for finding in verdict.findings}
    assert kinds >= set(expected["must_name"])
    assert not kinds & set(expected["must_not_name"])
    assert all(finding.examples[0].marks for finding in verdict.findings)
