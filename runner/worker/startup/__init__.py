"""Runs at the start of each Python process of the user's command. Both sides import this module.

This folder goes on the command's PYTHONPATH, where Python finds `sitecustomize`. A command may set PYTHONPATH anew,
so each environment that the runner builds also has a .pth file, which finds the folder by a variable.
"""

FOLDER_VARIABLE = "QUALIFY_STARTUP"
PTH_FILE = "qualify-startup.pth"
PTH_LINE = (
    f"import os, sys; folder = os.environ.get('{FOLDER_VARIABLE}'); "
    "folder and (sys.path.append(folder), __import__('qualify_process_log'))\n"
)
