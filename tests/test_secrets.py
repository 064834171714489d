import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.trainables.vocabulary.secrets import masked, redact


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at mysql+pymysql://me:p@ss/w@db:3306/x now", "at mysql+pymysql://me:***@db:3306/x now"),
        ("postgresql://db/x?user=me&password=abc", "postgresql://db/x?user=me&password=***"),
        ("https://abc@host/x", "https://***@host/x"),
        ("abfs://box@me.dfs.core.windows.net/x?sv=1&sig=a%2Fb", "abfs://box@me.dfs.core.windows.net/x?sv=1&sig=***"),
        ("env HF_TOKEN=x python train.py --api-key=y --lr 1", "env HF_TOKEN=*** python train.py --api-key=*** --lr 1"),
        ("train.py --wandb_key abc --db-password 'a b' -v", "train.py --wandb_key *** --db-password *** -v"),
        ("{'Authorization': 'Bearer abc.def'}", "{'Authorization': 'Bearer ***'}"),
        ("Namespace(api_key='y', lr=1)", "Namespace(api_key=***, lr=1)"),
        ('os.environ["STORE_KEY"] = "abc"', 'os.environ["STORE_KEY"] = ***'),
        (
            "--pwd hunter2 --key=abc --db_pwd=x --pass y",
            "--pwd *** --key=*** --db_pwd=*** --pass ***",
        ),
        ("--notify https://hooks.slack.com/services/T0/B0/xyz -v", "--notify https://hooks.slack.com/*** -v"),
        ("'https://discord.com/api/webhooks/12/abc'", "'https://discord.com/api/webhooks/***'"),
        ("https://me.webhook.office.com/webhookb2/a@b/c", "https://me.webhook.office.com/***"),
        ("https://api.telegram.org/bot12:abc/send", "https://api.telegram.org/bot***"),
        ("--slack-webhook-url=http://chat/abc", "--slack-webhook-url=***"),
        ("login(hf_" + "a" * 34 + ")", "login(***)"),
    ],
)
def test_a_secret_is_masked(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "http://host:5000/path",
        "--max-tokens 512 --tokenizer bert --pad_token=0 label_key=y tokens_per_s=5",
        "token = tokens[0]; sorted(rows, key=len)",
        "PWD=/home/me --keys a --sort-key loss --passes 2 https://host/docs/hooks.html",
        "--api-key={api_key} use_auth_token=True",
    ],
)
def test_a_trainings_own_words_stay(text):
    assert redact(text) == text


@given(st.text("ab=:/@ '-token_key", max_size=40))
def test_masking_twice_changes_no_more(text):
    assert redact(redact(redact(text))) == redact(redact(text))


def test_points_that_differ_in_a_secret_stay_apart():
    one, other = (masked("param_wandb_key", value) for value in ("first", "second"))
    assert one != other and one.startswith("***") and masked("param_lr", 0.1) == 0.1
