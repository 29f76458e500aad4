#!/usr/bin/env bash
# The real mpirun of Open MPI and mpiexec of MPICH.
. "$(dirname "$0")/common.sh"

need mpirun.openmpi "Debian's openmpi-bin"
need mpiexec.mpich "Debian's mpich"

# Each gets its own directory, because two that start at once race to make a shared one.
open_mpi() {
    TMPDIR=$(mktemp -d) mpirun.openmpi --allow-run-as-root --oversubscribe "$@"
}

# Each rank then has a parent of its own, so the parent cannot stand for the job.
wrapped_mpich() {
    # shellcheck disable=SC2016 # for the inner shell
    mpiexec.mpich -n 3 sh -c '"$@"; exit' wrapper "$@"
}

two_jobs_at_once open_mpi -n 3
two_jobs_at_once mpiexec.mpich -n 3
two_jobs_at_once wrapped_mpich

logged nested.log open_mpi -n 1 "$gradsync" run -n 3 -- "$launched" host
expect_job 3 3 0 nested.log
pass "gradsync run inside mpirun"

for launcher in open_mpi mpiexec.mpich; do
    for size in 1 2 5; do
        RANK=0 WORLD_SIZE=$size logged pod.log $launcher -n 2 "$launched" host
        expect_job 2 2 0 pod.log
    done
    pass "$launcher inside a pod that has RANK and WORLD_SIZE"
done

logged nested.log open_mpi -n 1 mpiexec.mpich -n 2 "$launched" host
expect_job 2 2 0 nested.log
logged nested.log open_mpi -n 2 "$gradsync" run -n 1 --nodes 1 -- "$launched" host
expect_lines 2 'runs alone.*OMPI_COMM_WORLD_SIZE=2' nested.log
pass "the inner launcher wins, and warns if it leaves a process alone"

open_mpi -n 2 -x RANK=0 -x WORLD_SIZE=3 "$launched" host &>doubt.log && fail "a doubtful job started"
[[ $(<doubt.log) == *WORLD_SIZE=3*OMPI_COMM_WORLD_SIZE=2* ]] || fail "not both in: $(<doubt.log)"
pass "two launchers that the ancestry cannot order are both named"

# shellcheck disable=SC2016 # for the inner shell
logged survivor.log open_mpi --enable-recovery -n 2 \
    sh -c '[ "$OMPI_COMM_WORLD_RANK" = 1 ] || kill -KILL $$; sleep 3; echo survived'
expect_lines 1 '^survived$' survivor.log
pass "--enable-recovery keeps survivors"

if has_cuda; then
    make_cluster
    spread=(./on node0 mpiexec.mpich -launcher rsh -launcher-exec /run/test/remote-shell
            -hosts "node0:2,node1:2" -n 4 "$launched" cuda)
    "${spread[@]}" &>bare.log </dev/null && fail "a job with no address started"
    [[ $(<bare.log) == *"set MASTER_ADDR"*GRADSYNC_TOKEN* ]] || fail "no advice in: $(<bare.log)"
    pass "two machines without an address are told what to set"

    export MASTER_ADDR=node0 GRADSYNC_TOKEN=s3cret
    logged mpich.log "${spread[@]}"
    expect_job 4 2 0 mpich.log
    pass "two machines under mpiexec"

    logged open.log ./on node0 mpirun.openmpi --allow-run-as-root --host node0:2,node1:2 -n 4 \
        --mca plm_rsh_agent /run/test/remote-shell -x MASTER_ADDR -x GRADSYNC_TOKEN "$launched" cuda
    expect_job 4 2 0 open.log
    pass "two machines under mpirun"
fi
finish
