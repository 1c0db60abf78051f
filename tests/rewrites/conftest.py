import os

# peft imports bitsandbytes, which would look for a CPU kernel on the Hub.
os.environ.setdefault("HF_HUB_OFFLINE", "1")
