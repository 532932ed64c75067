"""The .pth file of each built environment. It runs worker/inject/ also where a command resets PYTHONPATH."""

FOLDER_VARIABLE = "QUALIFY_STARTUP"
PTH_FILE = "qualify-startup.pth"
PTH_LINE = (
    f"import os, sys; folder = os.environ.get('{FOLDER_VARIABLE}'); "
    "folder and (sys.path.append(folder), __import__('qualify_process_log'))\n"
)
