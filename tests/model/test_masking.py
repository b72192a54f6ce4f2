import json
import time
import timeit
from types import SimpleNamespace

import pytest

from rayflow.model.masking import Masker, is_sensitive, may_hold_secrets, redact, redact_text, secrets_in
from rayflow.model.masking.restoring import DamagedMaskError, UncertainMaskError, restore
from rayflow.operations.xcoms.values import as_json
from rayflow.sdk.values.encoding import encode
from rayflow.storage.sealed_values import MaskedStorage
from rayflow.worker.reporting.output import secrets_of_run

SENSITIVE = """
    api-key X-API-Key apikey APIKey apiKey2 HF_KEY openai.key stripe_key_prod privateKey private_key_file pwd MYSQL_PWD
    PGPASSWORD passWord db_pass pgpass credentials aws_creds authtoken accessToken refresh_tokens tokens token_2 jwt
    Authorization basic_auth Cookie client_secret secret_id aws_access_key_id sshkey signing_keys fernet_key github_pat
    keyfile_dict service_account connection_string webhook_url auth_header bearer sentry_dsn proxy proxies passphrase
"""
PLAIN = """
    tokenizer tokenizer_path TOKENIZERS_PARALLELISM max_tokens maxNewTokens num_tokens eos_token_id pad_token
    tokens_per_second token_type_ids sort_key primary_key partition_key s3_key bucket_key cache_key key keys key_prefix
    keyword monkey author secretary bypass forward_pass passed path no_proxy password_min_length InvalidTokenError
    token_count my_key own_key
"""


@pytest.mark.parametrize("name", SENSITIVE.split())
def test_a_sensitive_name(name):
    assert is_sensitive(name) and may_hold_secrets(name)


@pytest.mark.parametrize("name", PLAIN.split())
def test_a_plain_name(name):
    assert not is_sensitive(name)


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://etl:HIDDEN@db:5432/sales",
        '{"acme key": "HIDDEN"}',
        "redis://:HID@D/EN@cache",
        "postgresql://me@srv:HIDDEN@srv/db",
        "mysql://u:HID'DEN@h/db",
        "pg://u:1234/HIDDEN@h",
        '{"url": "pg:\\/\\/u:HIDDEN@h"}',
        "password: |\n  HIDDEN\n\n  HIDDEN\nhost: db",
        "db:\n  - token:\n      HIDDEN",
        "auth:\n  type: basic\n  password: HIDDEN",
        "[db]\n  password = HID DEN\n",
        "host=h password = HIDDEN",
        '{"password":\n HIDDEN}',
        '[["Authorization", "Basic HIDDEN"]]',
        '[{"__rayflow__": "tuple", "value": ["X-API-Key", "HIDDEN"]}]',
        "<db><password>HIDDEN</password></db>",
        "https://HIDDENHIDDENHIDDEN@github.com/org/repo",
        "etl:HIDDEN@tcp(db:3306)/sales",
        "https://lake/a.csv?sv=2020&sig=HIDDEN&se=1",
        "https://lake/a.csv?X-Amz-Signature=HIDDEN",
        "https://hooks.slack.com/services/HIDDEN/HIDDEN",
        "host=db password=HIDDEN user=etl",
        "Server=db;Uid=etl;Pwd=HID DEN;Encrypt=yes",
        '{"host": "db", "password": "HID\\"DEN",}',
        "{'host': 'db', 'api-key': 'HIDDEN'}",
        '{"host": "db", "token": "HIDDEN',
        '{"credentials": {"a": ["HIDDEN", "}"], "b": "HIDDEN"},}',
        "{host: db, pwd: HIDDEN}",
        '{"password": "HIDDEN", "password": null}',
        json.dumps({"inner": json.dumps({"deeper": json.dumps({"secret": "HIDDEN"})})}),
        json.dumps({"inner": json.dumps({"secret": "HIDDEN"})})[:-1],
        '[{"name": "DB_PASSWORD", "value": "HIDDEN"}]',
        '["psql", "--password", "HIDDEN"]',
        "db:\n  user: etl\n  password: HID DEN\n",
        "[db]\npassword = HIDDEN\n",
        "curl -H 'X-API-Key: HIDDEN' --token HIDDEN https://api",
        "sent Authorization: Basic HIDDEN",
        "-----BEGIN RSA PRIVATE KEY-----\nHIDDEN\nHIDDEN\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_is_told_by_its_shape(text):
    shown = redact_text(text)
    assert may_hold_secrets(json.dumps(["x" * 200, text]))
    assert "***" in shown and "HID" not in shown and "DEN" not in shown
    assert redact_text(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "http://db:8080/find?mail=ann@example.com&sort_key=id",
        '{ "tokenizer": "bert",  "max_tokens": 5, "tokens": ["a", "cat"], "use_token": true, "token": null }',
        '{"hot_key": "F5", "music_key": "C major", "lookup": {"acme_key": [1, 2]}, "credentials": []}',
        "step 5: tokens=512 loss=0.3",
        "    token = fetch()",
        "Invalid password: it is too short",
        "jwt.InvalidTokenError: expired1",
        'psql --password "$PGPASSWORD"',
        '{"pass@1": 0.4, "pass@10": 0.6, "pass": 17, "token_f1": 0.8, "proxy_loss": 0.3, "proxy_model": "gpt2"}',
        '{"tokens": [[101, 2023, 2003, 1037]], "auth": "none", "monitor_key": "val_loss", "best_key": "val_f1"}',
        '{"pass@1": {"__rayflow__": "numpy", "value": ["float64", 0.4]}, "tokens": ["internationalization"]}',
        "tokens: 123 loss: 0.3",
        "ssh://git@github.com:org/repo@main https://hub:8080/users/ann@example.com ['s3://a:b','c@d']",
        "db:\n  password:\n  host: a",
        "    password = read(path)",
        "usage: login <password> <b>now</b>",
        "step 3 tokens: 1.2M, token: [101, 2023]",
        "Done. PASS=12 WARN=0",
    ],
)
def test_ordinary_text_is_left_as_it_is(text):
    assert redact_text(text) == text


@pytest.mark.parametrize("name", ["HF_KEY", "LAB_KEY", "api-key", "pwd", "token", "pin", "db_pass"])
@pytest.mark.parametrize("value", ["training", "123456"])
def test_a_setting_with_a_secrets_name_is_one_whatever_it_looks_like(name, value):
    assert redact(value, name) == "***" and secrets_in(value, name) == {value}


def test_a_number_is_a_secret_under_a_strong_name():
    assert redact({"pin": 1234, "password": 5, "api_token": 6}) == dict.fromkeys(
        ["pin", "password", "api_token"], "***"
    )
    assert redact_text("DB_PASS=1234 pin=12") == "DB_PASS=*** pin=***"


def test_words_and_columns_under_weak_names_are_not_masked_elsewhere():
    key = "hf_a8Kq02LmZx7Rt5Yw"
    assert secrets_in([{"token": "training"}, "token=accuracy", {"token": "hunter22"}]) == {"hunter22"}
    assert secrets_in([{"token": word} for word in (key, *(f"word{n:03}" for n in range(30)))]) == {key}


def test_of_a_runs_variables_only_secrets_are_masked():
    plain = {"DEVICE": "cuda", "TOKENIZERS_PARALLELISM": "true", "EPOCHS": "1000", "M": "meta-llama/Llama-3.1-8B"}
    secret = {"HF_TOKEN": "word", "DB": "pg://u:hunter22@db", "ANY": "a8Kq02LmZx7Rt5Yw"}
    assert secrets_of_run(plain | secret) == {"word", "hunter22", "a8Kq02LmZx7Rt5Yw"}


def test_people_are_shown_a_pickles_type_and_not_its_bytes(tmp_path):
    shown = as_json(MaskedStorage(str(tmp_path)), "k", encode([SimpleNamespace(word="unseen")]))
    assert json.loads(shown) == [{"__rayflow__": "pickle", "type": "SimpleNamespace"}]


@pytest.mark.parametrize(
    "piece",
    ["key", "key ", "://a:", '"token":{', "password='", "a" * 99 + "key=", "tokens=1,", "token: [1", "PRIVATE KEY "],
)
def test_masking_a_hostile_log_takes_linear_time(piece):
    def seconds(count):
        # The work of a regex cannot be counted. This is the thread's own processor time, with no garbage collection,
        # and the best of three, so that a busy machine cannot change how it grows with the size.
        text = "-----BEGIN " + piece * count
        return min(timeit.repeat(lambda: Masker().mask(text), timer=time.thread_time, number=1, repeat=3))

    assert seconds(12_000) < 24 * seconds(1_000) + 0.05


A, B = {"host": "a", "password": "of-a"}, {"host": "b", "password": "of-b"}
SEEN_A, SEEN_B, C = redact(A), redact(B), {"host": "c", "password": "of-c"}


@pytest.mark.parametrize(
    ("stored", "edited", "restored"),
    [
        ([A, B], [SEEN_B, SEEN_A], [B, A]),
        ([A, B], [SEEN_B], [B]),
        ([A, B], [C, SEEN_A, SEEN_B], [C, A, B]),
        (A, SEEN_A | {"host": "z"}, A | {"host": "z"}),
        ({"x": A, "y": B}, {"x": SEEN_A | {"port": 1}, "y": SEEN_B}, {"x": A | {"port": 1}, "y": B}),
        ({"url": "pg://u:of-a@old"}, {"url": "pg://u:***@new"}, {"url": "pg://u:of-a@new"}),
        ('{"password": "of-a",}', '{"password": "***"}', '{"password": "of-a"}'),
        (json.dumps(A), '{"host": "a", "password": "***",}', '{"host": "a", "password": "of-a",}'),
        ({"host": "a"}, {"password": "a***b"}, {"password": "a***b"}),
        (A, {"password": "a*b"}, {"password": "a*b"}),
        (A, SEEN_A | {"glob": "a/**"}, A | {"glob": "a/**"}),
        ("host: a\npassword: of-a\n", "host: b\npassword: ***\nport: 1", "host: b\npassword: of-a\nport: 1"),
        ("a:\n pwd: of-a\nb:\n pwd: of-b", "a:\n pwd: new\nb:\n pwd: ***", "a:\n pwd: new\nb:\n pwd: of-b"),
        ("a rule", "***", "***"),
    ],
)
def test_a_secret_is_restored_where_that_is_certain(stored, edited, restored):
    assert restore("It", edited, stored) == restored


@pytest.mark.parametrize(
    ("stored", "edited"),
    [
        ([A, B], [SEEN_A, SEEN_B | {"host": "c"}]),
        ([A, B], [SEEN_A, SEEN_A, SEEN_B]),
        ([A, A | {"password": "other"}], [SEEN_A]),
        ({"x": A}, {"renamed": SEEN_A}),
        ({"x": A, "y": B}, {"x": SEEN_B, "y": SEEN_A}),
        ({"x": A, "y": B}, {"x": SEEN_B | {"host": "c"}}),
        (A, {"host": "a", "pasword": "***"}),
        (A, {"password": "***new"}),
        (A, {"password": "new***x"}),
        ("prod:\n  password: of-a", "staging:\n  password: ***\nprod:\n  password: new1"),
        ("prod:\n  password: of-a", "staging:\n  password: ***\nprod:\n  host: b"),
        ("- name: a\n  password: of-a\n- name: b\n  token: of-b", "- name: b\n  password: ***"),
        ("- name: a\n  pwd: of-a\n- name: b\n  token: of-b", "- name: b\n  pwd: ***\n- name: a\n  token: ***"),
        ("pg://u:of-a@prod", "pg://u:***@staging\npg://u:new@prod"),
        ({"host": "a"}, {"password": "***"}),
        ("plain", "pg://u:***@db"),
        ("pg://u:of-a@db", "pg://other:***@db"),
        ("pg://u:of-a@db", "pg://u:***x@db"),
        ("pg://u:of-a@db", "***"),
        (json.dumps([A, B]), json.dumps([SEEN_B, SEEN_A])[:-1]),
    ],
)
def test_any_other_mask_is_refused(stored, edited):
    with pytest.raises(UncertainMaskError):
        restore("It", edited, stored)


@pytest.mark.parametrize("left", ["*", "**", "*new**", "**new"])
@pytest.mark.parametrize("form", ['{"password": "%s"}', "a: 1\npassword: %s\nb: 2", "pg://u:%s@db"])
def test_what_is_left_of_a_mask_does_not_replace_the_secret(form, left):
    with pytest.raises(DamagedMaskError):
        restore("It", form % left, form % "of-a")


def test_an_edit_of_json_changes_nothing_else_in_its_text():
    stored = '{\n  "v": 1.10,\n  "db": [{"pin": 1.50}, 0.12345678901234567890123],\n  "pwd": "a\\"é",  "n": 1\n}\n'
    shown = redact_text(stored)
    assert shown == stored.replace("1.50", '"***"').replace('a\\"é', "***")
    assert restore("It", shown.replace('"n": 1', '"n": 2'), stored) == stored.replace('"n": 1', '"n": 2')
