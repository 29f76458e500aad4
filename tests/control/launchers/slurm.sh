#!/usr/bin/env bash
# A real Slurm, with jobs on one node and on two.
# Exit status 77 says that it does not start on this machine.
. "$(dirname "$0")/common.sh"

need slurmctld "Debian's slurmctld"
need slurmd "Debian's slurmd"
need srun "Debian's slurm-client"
need munged "Debian's munge"

make_cluster
mkdir -p /run/munge state spool-node0 spool-node1
head -c 128 /dev/urandom >munge.key
chmod 600 munge.key
munged --force --key-file "$PWD/munge.key" --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"

export SLURM_CONF=$PWD/slurm.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=head(198.51.100.100)
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmdPidFile=$PWD/%n.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1
NodeName=node[0-1] CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
if ! { slurmctld && ./on node0 slurmd && ./on node1 slurmd && timeout 60 srun -N 2 true; }; then
    tail ./*.log
    exit 77
fi

two_jobs_at_once srun -N 1 -n 3
two_jobs_at_once srun --mpi=pmi2 -N 1 -n 3

logged submit.log sbatch --wait -N 1 -n 3 -o batch.log --wrap "'$launched' host; JOB=2 srun '$launched' host"
expect_job 1 1 0 batch.log
expect_job 3 3 2 batch.log
pass "an sbatch script is one rank, and its srun three"

WORLD_SIZE=3 logged exported.log srun -N 1 -n 3 "$launched" host
expect_job 3 3 0 exported.log
pass "srun with only WORLD_SIZE exported"

logged nested.log srun -n 1 "$gradsync" run -n 3 -- "$launched" host
expect_job 3 3 0 nested.log
pass "gradsync run inside srun"

srun -N 2 -n 4 "$launched" host &>bare.log </dev/null && fail "a job with no token started"
[[ $(<bare.log) == *"needs GRADSYNC_TOKEN"* ]] || fail "no advice in: $(<bare.log)"
pass "two nodes without a token are told what to set"

RANK=0 WORLD_SIZE=1 logged pod.log srun -N 1 -n 2 "$launched" host
expect_job 2 2 0 pod.log
pass "srun under RANK=0 and WORLD_SIZE=1"

# Task 0 alone has the terminal, so only its shell reads the commands.
printf '%s\n' "'$launched' host >shell.log 2>&1" "srun --overlap '$launched' host &>inner.log </dev/null" exit |
    script -qec "srun -N 1 -n 2 --pty bash --norc" /dev/null >terminal.log
expect_job 1 1 0 shell.log
expect_lines 1 'runs alone.*srun' shell.log
expect_job 2 2 0 inner.log
logged terminal.log script -qec "srun -N 1 -n 2 --pty sh -c \"'$launched' host >>direct.log; exit\"" /dev/null
expect_job 2 2 0 direct.log
pass "the shell of srun --pty is one rank; its srun, and a program under --pty, are two"

# shellcheck disable=SC2016 # for the inner shell
srun --kill-on-bad-exit=0 --wait=0 --no-kill -N 1 -n 2 \
    sh -c '[ "$SLURM_PROCID" = 1 ] || kill -KILL $$; sleep 3; echo survived' &>survivor.log </dev/null || true
expect_lines 1 '^survived$' survivor.log
pass "srun keeps survivors"

if has_cuda; then
    GRADSYNC_TOKEN=s3cret logged parts.log srun -w node1 -n 2 "$launched" cuda : -w node0 -n 1 "$launched" cuda
    expect_job 3 2 0 parts.log
    pass "a heterogeneous step whose rank 0 is on the last host"

    GRADSYNC_TOKEN=s3cret logged two.log srun -N 2 --ntasks-per-node 2 "$launched" cuda
    expect_job 4 2 0 two.log
    pass "two nodes, with no address given"
fi

srun -N 2 -n 2 "$gradsync" run -n 1 true &>twice.log </dev/null && fail "two separate jobs started"
expect_lines 2 "job of 2 processes.* pass --nodes, --node-rank and --address" twice.log
if has_cuda; then
    # shellcheck disable=SC2016 # each node expands it
    GRADSYNC_TOKEN=s3cret logged joined.log srun -N 2 -n 2 sh -c 'exec "$0" run -n 2 --nodes 2 \
        --node-rank "$SLURM_NODEID" --address node0 "$1" cuda' "$gradsync" "$launched"
    expect_job 4 2 0 joined.log
    expect_lines 0 warning joined.log
fi
pass "a gradsync run on each node is told how to form one job"

cat >listener <<'END'
#!/bin/bash
trap 'echo "got USR1"' USR1
trap 'echo "got TERM"; end=$((SECONDS + 2))' TERM
echo listening
until ((SECONDS > ${end:-60})); do read -rt 0.05 <>fifo; done
echo saved
END
chmod +x listener
mkfifo fifo
# usage: start_listeners COMMAND_BEFORE_GRADSYNC
start_listeners() {
    : >signals.log
    job=$(sbatch --parsable -N 1 -o signals.log --wrap "$1 '$gradsync' run -n 2 ./listener")
    await_lines 2 listening signals.log
}
# usage: expect_one_each COMMAND_BEFORE_GRADSYNC SCANCEL_OPTION...
expect_one_each() {
    start_listeners "$1"
    scancel "${@:2}" --signal USR1 "$job"
    await_lines 2 "got USR1" signals.log
    scancel "$job"
    await_lines 2 saved signals.log
    expect_lines 2 "got USR1" signals.log
    expect_lines 2 "got TERM" signals.log
    pass "scancel${2:+ $2} reaches each rank once under '$1 gradsync run'"
}
expect_one_each "exec" --batch
expect_one_each "exec" --full
expect_one_each "srun -n 1"

start_listeners "srun -n 1"
scontrol suspend "$job"
sleep 3
scontrol resume "$job"
scancel --signal TERM "$job"
await_lines 2 saved signals.log
expect_lines 2 "got TERM" signals.log
pass "a suspended gradsync run resumes"
finish
