import pytest

from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.verdict import decide
from studies.real_replies import CASES, SIDES, expectations, labels_as_judge, replies

EXPECTED = expectations(CASES) if CASES.exists() else {}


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
    verdict = decide(*(records(case, side, None) for side in SIDES))
    if expected["truth"] != "bad":
        assert verdict.verdict == {"sound": "unverified", "broken": "worse"}[expected["truth"]]
    kinds = {finding.kind for finding in verdict.findings}
    assert kinds >= set(expected["must_name"])
    assert not kinds & set(expected["must_not_name"])
    assert all(finding.examples[0].marks for finding in verdict.findings)
    if "verdict_with_labels" in expected:
        judge = labels_as_judge(case)
        assert (
            decide(*(records(case, side, judge) for side in SIDES)).verdict == expected["verdict_with_labels"]
        )
