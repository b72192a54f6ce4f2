from tests.sdk.conftest import bundle as bundle
from tests.sdk.conftest import configure as configure
