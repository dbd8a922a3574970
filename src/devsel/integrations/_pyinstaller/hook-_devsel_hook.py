"""The guard's libraries and the layer's manifest go into a bundle as they are."""

from PyInstaller.utils.hooks import collect_data_files

datas = collect_data_files("_devsel_hook", subdir="native")
