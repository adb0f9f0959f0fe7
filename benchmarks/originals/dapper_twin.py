"""One twin experiment in DAPPER, with the tuning that it suggests. Prints its RMSE and CPU seconds as JSON.

python dapper_twin.py METHOD SEED
"""

import json
import os
import sys
import time

os.environ["MPLBACKEND"] = "agg"

import dapper
from dapper import da_methods
from dapper.mods import Chronology
from dapper.mods.Lorenz96.sakov2008 import HMM
from dapper.tools import progressbar

method, seed = sys.argv[1], int(sys.argv[2])
every = 4 if method == "ienks" else 1
experiment = {
    "etkf": da_methods.EnKF("Sqrt", N=24, infl=1.013, rot=True),
    "letkf": da_methods.LETKF(N=7, infl=1.04, loc_rad=4, rot=True),
    "ienks": da_methods.iEnKS("Sqrt", N=20, Lag=4, xN=2),
}[method]
progressbar.disable_progbar = True
HMM.tseq = Chronology(0.05, dko=every, Ko=1100, BurnIn=5 * every)
dapper.set_seed(seed)
twin = HMM.simulate()
start = time.process_time()
experiment.assimilate(HMM, *twin)
seconds = time.process_time() - start
experiment.stats.average_in_time()
print(json.dumps({"rmse": experiment.avrgs.err.rms.a.val, "cpu_s": seconds}))
