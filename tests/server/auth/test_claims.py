import subprocess
import sys

import pytest

from rayflow.model.errors import ForbiddenError, InvalidError
from rayflow.operations.auth.claims import user_from
from rayflow.settings import load_settings

BASE = {"issuer": "https://id.example.com", "client_id": "rayflow", "admins": "platform", "operators": "ops"}


def rules(tmp_path, **more):
    given = {f"RAYFLOW__OIDC__{key.upper()}": value for key, value in (BASE | more).items()}
    return load_settings(given | {"RAYFLOW_HOME": str(tmp_path)}).oidc


@pytest.mark.parametrize(
    ("more", "claims", "expected"),
    [
        ({}, {"groups": "ops"}, ("operator", False, None)),
        ({"submitters": '["cn=ml,o=x"]'}, {"groups": ["platform", "cn=ml,o=x"]}, ("admin", True, None)),
        ({"viewers": "*"}, {}, ("viewer", False, None)),
        ({"groups_claim": "realm.roles"}, {"realm": {"roles": ["ops"]}}, ("operator", False, None)),
        ({"team_claim": "unit"}, {"groups": ["ops"], "unit": ["sales", "vision"]}, ("operator", False, "vision")),
        ({}, {"groups": ["*", {"ops": 1}]}, "in no group"),
        ({"team_claim": "unit"}, {"groups": ["ops"], "unit": "sales"}, "in no team"),
        ({"team_claim": "groups"}, {"groups": ["ops", "vision", "speech"]}, "in the teams speech, vision"),
        ({"teams": '{"ops": "typo"}'}, {"groups": ["ops"]}, "no team 'typo'"),
        ({}, {"groups": ["ops"], "preferred_username": "ann\n"}, "must be a name"),
        ({"username_claim": "email"}, {"groups": ["ops"], "email": "a@b.c", "email_verified": False}, "not verified"),
    ],
)
def test_the_rules_give_a_role_and_a_team_or_refuse(tmp_path, more, claims, expected):
    arguments = rules(tmp_path, **more), {"preferred_username": "ann"} | claims, ["speech", "vision"]
    if isinstance(expected, str):
        with pytest.raises(ForbiddenError, match=expected):
            user_from(*arguments)
    else:
        user = user_from(*arguments)
        assert (user.role, user.may_submit, user.team) == expected


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"issuer": "http://id.example.com"}, "https://"),
        ({"client_id": ""}, "client_id"),
        ({"admins": "", "operators": ""}, "nobody is admitted"),
        ({"scopes": "profile"}, "openid"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, more, words):
    with pytest.raises(InvalidError, match=words):
        rules(tmp_path, **more)


@pytest.mark.slow
def test_the_server_starts_without_authlib():
    program = "import sys, rayflow.server.main; assert not {'authlib', 'joserfc'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
