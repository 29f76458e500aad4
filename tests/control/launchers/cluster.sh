#!/usr/bin/env bash
# Jobs across three network namespaces on gpusim: healthy, with a death, partitioned and delayed.
. "$(dirname "$0")/common.sh"

need vde_switch "Debian's vde-switch"
need wirefilter "Debian's vde-wirefilter"

make_cluster
export GRADSYNC_TOKEN=s3cret
run=("$gradsync" run -n 2 --nodes 3 --node-rank NODE --address)
# shellcheck disable=SC2016 # for the inner shell
pods=(env WORLD_SIZE=3 MASTER_PORT=29500 sh -c 'RANK=$0 exec "$@"' NODE)

start_endless_job() {
    MASTER_ADDR=node0 start_on_nodes 3 "${pods[@]}" "$launched" cuda forever
    await_lines 3 '^step 3$' node?.log
}

# The link keeps its carrier, so the node is not told.
cut_off() {
    ip link set "$1" nomaster
}

reconnect() {
    ip link set "$1" master fabric
}

await_files() {
    local file end=$((SECONDS + 60))
    for file; do
        until [[ -s $file ]]; do
            ((SECONDS < end)) || fail "$file is missing: $(cat node?.log)"
            sleep 0.05
        done
    done
}

# Routes a link through wirefilter, which works on kernels without netem. usage: delay LINK MS
delay() {
    ip link add detour up type bridge
    ip tuntap add near mode tap
    ip tuntap add far mode tap
    ip link set "$1" master detour
    ip link set near up master detour
    ip link set far up master fabric
    vde_switch --daemon --hub --tap near --sock "$PWD/switch" </dev/null &>switch.log
    setsid -f sh -c "sleep infinity | wirefilter -v $PWD/switch:tap://far -d $2" </dev/null &>filter.log
}

for address in node0 2001:db8::10; do
    run_on_nodes 3 "${run[@]}" $address -- "$launched" cuda
    expect_job 6 2 0 node?.log
    pass "gradsync run with --address $address"
done

run_on_nodes 3 "${run[@]}" node0 -- "$gradsync" check
for n in 0 1 2; do
    [[ $(<node0.log) == *"node$n"* ]] || fail "gradsync check does not show node$n: $(<node0.log)"
done
pass "gradsync check"

FINAL_SIZE=2 logged one.log "$gradsync" run -n 2 --restarts 1 -- "$launched" host recover
expect_lines 2 '^finished with 2$' one.log
pair=("$gradsync" run -n 1 --nodes 2 --node-rank NODE --address node0 --min-ranks 1)
FINAL_SIZE=2 run_on_nodes 2 "${pair[@]}" --restarts 1 -- "$launched" cuda recover
expect_lines 2 '^finished with 2$' node?.log
pass "rank 0 is replaced, on one machine and on two"

FINAL_SIZE=1 start_on_nodes 2 "${pair[@]}" -- "$launched" cuda recover
wait "${started[1]}" || fail "the survivor did not finish: $(<node1.log)"
wait
pass "half of a job goes on at the word of the other half's launcher"

# The replacement runs on a machine that the job has never seen, and becomes its rank 0.
survivor=${gradsync%/*}/tests/cli/survivor
halves=("$gradsync" run -n 2 --nodes 2 --address node0 --min-ranks 2 --witness witness --node-rank)
export TEST_MEMORY=cuda
GRADSYNC_TIMEOUT=6 start_on_nodes 2 "${halves[@]}" NODE -- "$survivor"
await_files of4-{0..3}
rm of4-?
cut_off link0
kill -KILL "${started[0]}"
await_files of2-{2,3}
./on node2 "${halves[@]}" 0 -- "$survivor" &>node2.log </dev/null &
await_files of4-{0..3}
touch stop
wait $! "${started[1]}" || fail "the job did not finish: $(cat node[12].log)"
expect_lines 4 '^rank (.) ends as \1 of 4' node[12].log
rm stop of?-?
reconnect link0
pass "with a witness, the first of two machines loses power, and is replaced at a new address"

GRADSYNC_TIMEOUT=6 start_on_nodes 2 "${halves[@]}" NODE -- "$survivor"
await_files of4-{0..3}
cut_off link0
await_lines 2 '^GRADSYNC_ERR_TIMEOUT: .*witness' node[01].log
touch stop
wait
expect_lines 2 '^rank . ends as . of 2' node[01].log
reconnect link0
pass "with a witness, exactly one side of a partition goes on"

mkfifo id
run_on_nodes 2 "$launched" cuda id id NODE 2
expect_job 2 1 0 node?.log
pass "an id"

MASTER_ADDR=master-0 start_on_nodes 3 "${pods[@]}" "$launched" cuda
sleep 1
printf '%s master-0\n' 198.51.100.99 198.51.100.10 >>hosts
await_lines 3 ', sums ' node?.log
expect_job 3 1 0 node?.log
wait
pass "pods whose master's name resolves late, and first to a dead address"

MASTER_ADDR=node0 start_on_nodes 3 "${pods[@]}" "$launched" host
wait
expect_lines 3 '^GRADSYNC_ERR_.*machine' node?.log
pass "host memory is refused"

for victim in 2 0; do
    start_endless_job
    kill -KILL "${started[victim]}"
    SECONDS=0
    wait
    ((SECONDS <= 3)) || fail "the survivors took $SECONDS s"
    expect_lines 2 "^GRADSYNC_ERR_PEER: rank $victim .*on node$victim. died" node?.log
    pass "rank $victim is killed"
done

GRADSYNC_TIMEOUT=4 start_endless_job
cut_off link2
SECONDS=0
wait
((SECONDS <= 4 + 4)) || fail "the ranks took $SECONDS s"
expect_lines 2 '^GRADSYNC_ERR_TIMEOUT: .*waiting for rank 2 .*cut off.*step [0-9]+' node[01].log
expect_lines 1 '^GRADSYNC_ERR_TIMEOUT: .*waiting for rank 0 .*cut off' node2.log
reconnect link2
pass "a partition"

start_endless_job
cut_off link0
sleep 2
steps=$(grep -c '^step' node1.log)
reconnect link0
await_lines 3 "^step $((steps + 10))\$" node?.log
expect_lines 0 'GRADSYNC_ERR' node?.log
kill -KILL "${started[@]}"
wait
pass "a partition that heals within the timeout"

delay link1 100+20
before=${EPOCHREALTIME/[.,]/}
./on node0 bash -c ': </dev/tcp/node1/9' 2>/dev/null || true
((${EPOCHREALTIME/[.,]/} - before >= 160000)) || fail "a refused connection shows no delay"
run_on_nodes 3 "${run[@]}" node0 -- "$launched" cuda
expect_job 6 2 0 node?.log
start_endless_job
kill -KILL "${started[2]}"
wait
expect_lines 2 '^GRADSYNC_ERR_PEER: rank 2 .*died' node?.log
pass "a delay of 100 ms each way"
finish
