import re

from examples import serve


def test_each_request_gets_the_tokens_that_it_gets_alone(capsys):
    serve.main()
    counts, verdict = capsys.readouterr().out.splitlines()
    assert verdict.startswith("6 of 6 requests")
    assert len(re.findall(r"\b[1-9]\d* (prefixes reused|drafts \w+)", counts)) == 3


def test_a_wrong_state_would_be_seen(monkeypatch, capsys):
    def from_nothing(self, request):
        request.seen = serve.PREFIX * (len(request.tokens) > serve.PREFIX)
        return request

    monkeypatch.setattr(serve.Server, "admit", from_nothing)
    serve.main()
    assert "6 of 6" not in capsys.readouterr().out


def test_the_same_bits(capsys):
    serve.main(same_bits=True)
    _, verdict, bits = capsys.readouterr().out.splitlines()
    assert verdict.startswith("6 of 6 requests") and bits.startswith("0 outputs")
