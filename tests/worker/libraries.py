"""Libraries that do things as they load. Each has a `probe`, which tells whether it works as in a new interpreter."""

# A fork can be given its own of whatever these leave.
FIT = {
    "plain": "def probe(): return 'same'",
    "with_generator": "import random\nRNG = random.Random()\ndef probe(): return RNG.random()",
    "with_open_file": "FILE = open(__file__)\ndef probe(): return os.read(FILE.fileno(), 9) == b'import os' and 'same'",
    "with_warning": "print('loading the library')\ndef probe(): return 'same'",
}
UNFIT = {
    "with_thread": """
        from concurrent.futures import ThreadPoolExecutor
        POOL = ThreadPoolExecutor(1)
        POOL.submit(int).result()
        def probe(): return POOL.submit(str, "same").result(5)
    """,
    "with_native_thread": """
        import _thread
        _thread.start_new_thread(time.sleep, (600,))
        def probe(): return len(os.listdir("/proc/self/task")) == 2 and "same"
    """,
    "with_socket": """
        import socket
        OURS, THEIRS = socket.socketpair()
        def probe():
            OURS.send(b".")
            return THEIRS.recv(9, socket.MSG_PEEK) == b"." and "same"
    """,
    "with_shared_memory": """
        import mmap
        MEMORY = mmap.mmap(-1, 1)
        def probe():
            MEMORY[0] += 1
            return MEMORY[0] == 1 and "same"
    """,
    "with_temporary_folder": """
        import tempfile
        FOLDER = tempfile.TemporaryDirectory()
        def probe(): return FOLDER.name
    """,
    "with_id": "import uuid\nID = uuid.uuid4().hex\ndef probe(): return ID",
    "with_stamp": "import datetime\nSTAMP = datetime.datetime.now().isoformat()\ndef probe(): return STAMP",
    "with_variable": """
        from rayflow import Variable
        STAGE = Variable.get("library_stage", "unset")
        def probe(): return STAGE
    """,
    "with_folder": "def probe(folder=os.getcwd()): return folder == os.getcwd() and 'same'",
    "with_start": "START = time.time()\ndef probe(): return START",
    "with_seed": """
        import random
        random.seed(1)
        def probe(): return random.random() == random.Random(1).random() and "same"
    """,
    "with_numpy_generator": "import numpy\nRNG = numpy.random.default_rng()\ndef probe(): return RNG.random()",
    "with_numpy_seed": """
        import numpy
        numpy.random.seed(1)
        def probe(): return numpy.random.rand() == numpy.random.RandomState(1).rand() and "same"
    """,
    "with_local_settings": "FOUND = os.path.exists('dags')\ndef probe(): return FOUND and 'same'",
    "with_context": "TASK = os.environ.get('AIRFLOW_CTX_TASK_ID')\ndef probe(): return TASK == 'use' and 'same'",
}
# Those whose probe must differ from one attempt to the next. The others' must give "same".
VARYING = {"with_generator", "with_temporary_folder", "with_id", "with_stamp", "with_start", "with_numpy_generator"}
LIBRARIES = (
    FIT
    | UNFIT
    | {
        "configurable": "COLOUR = os.environ.get('COLOUR')",
        "meddling": "import decimal\ndecimal.getcontext().prec = 3",
        "engine": "import configurable\nCOLOUR = configurable.COLOUR",
        "with_settings": "from pathlib import Path\nTEXT = Path(os.environ['SETTINGS']).read_text()",
        "first_only": "import sys\nassert 'plain' not in sys.modules\nKEY = os.urandom(8)",
        "counted": "os.system('printf . >> $FILE')",
        "with_cache": "if not os.path.exists(os.environ['FILE']):\n    open(os.environ['FILE'], 'w').close()",
        "with_log": "with open(os.environ['FILE'], 'a') as file:\n    print(os.getpid(), file=file)",
        "reading_log": "os.path.exists(os.environ['FILE'])",
        "crashing_alone": "if 'AIRFLOW_CTX_DAG_ID' not in os.environ:\n    os.kill(os.getpid(), 9)",
        "slow": "while not os.access(os.environ['FILE'], os.F_OK):\n    time.sleep(0.02)",
        "upgraded": "VERSION = 1",
    }
)
