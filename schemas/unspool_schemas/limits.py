"""The limits on a job. docs/jobs.md lists them for users."""

MAX_JOB_BYTES = 16 << 20
MAX_NESTING = 64
MAX_VALUES = 200_000
MAX_DIGITS = 300  # the time to convert an integer is quadratic in its length
MAX_TOOLS = 512
MAX_ID_LENGTH = 128
MAX_NAME_LENGTH = 256
MAX_SALT_LENGTH = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_METADATA_BYTES = 64 << 10
MAX_TOKENS = 2**31 - 1
MAX_TIMEOUT = 30 * 24 * 3600
MAX_PRIORITY = 2**31 - 1
MAX_TENANT_LENGTH = 64
MAX_REASON_LENGTH = 1024
MAX_GROUPS = 256  # for each tenant, and for the operators together
MAX_DELIVERIES = 1_000_000
