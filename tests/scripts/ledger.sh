# A rank that is deaf to TERM, and writes to a shared folder until the file `go` is there.
# The files crash-HOST, and slow-HOST, make that host's ranks crash, or take long to stop.
host=$(hostname)
trap '[ -e "slow-$host" ] || exit 143; echo "stopping on $host"' TERM
echo "attempt $TORCHELASTIC_RESTART_COUNT rank $RANK of $WORLD_SIZE on $host" \
  "slurm ${SLURM_NODEID:-} ${SLURM_NNODES:-} ${SLURM_NTASKS:-} ${SLURM_JOB_NODELIST:-}"
until [ -e go ]; do
  echo "${SLURM_RESTART_COUNT:-0} $TORCHELASTIC_RESTART_COUNT $RANK $host" >> ledger
  [ -e "crash-$host" ] && kill -SEGV $$
  sleep 0.1
done
echo "rank $RANK is done"
