# Each key of DeepSpeed's config, changed by itself. The cells come from the schema of the stack under test.
steps: 6
from_schema: true
