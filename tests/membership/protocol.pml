/* A model of how the N members of one generation decide on the next: src/membership/proposer.c,
 * acceptor.c and gs_view_quorum(). The claim is that they never decide two different views.
 * Each generation then has one successor at most, and so there is one live group at most.
 *
 * Every ballot is a process, so that ballots overlap and their messages arrive in any order. One
 * that stops anywhere stands for a coordinator that died or was cut off, or for a lost message. The
 * coordinator may take any members for absent, and any absent one for closed, so the model covers
 * all partitions and all mistakes about timing. The members are placed on machines in every way.
 *
 * With WITNESS, the job has the witness of src/membership/witness.c.
 *
 * The switches NO_FENCE, ANY_TIE and NO_ADOPTION each break one rule. So do those for the witness:
 * it chooses anew each time (FICKLE), a majority of ranks does not ask it (COUNTS_RANKS), or word of
 * a death breaks a tie too (TAKES_WORD). NEVER_DECIDES makes the false claim that nothing is ever
 * decided, and NEVER_SMALLER that fewer than half of the ranks never win a tie. */

#define ALL ((1 << N) - 1)
#define HAS(set, i) (((set) >> (i)) & 1)
#define COUNT(s) (HAS(s, 0) + HAS(s, 1) + HAS(s, 2) + HAS(s, 3) + HAS(s, 4))

byte neighbours[N]; /* the set of members on each one's machine, itself included */
byte out;           /* the set of members that are dead or fenced, and never vote again */
byte promised[N], accepted_ballot[N], accepted_view[N];
byte decided; /* a view is named after the ballot that first proposed it */
byte chosen;  /* the set of members on the machine that the witness has chosen; at first none */

inline pick(i, set) {
    if
    :: HAS(set, 0) -> i = 0
    :: HAS(set, 1) -> i = 1
    :: HAS(set, 2) -> i = 2
    :: HAS(set, 3) -> i = 3
    :: HAS(set, 4) -> i = 4
    fi
}

#define IS_FIRST_ON_MACHINE(i) ((voters & neighbours[i] & ((1 << i) - 1)) == 0)
/* The set of members that would vote in this ballot. */
#define IS_OPEN(i) ((ballot >= promised[(i) % N]) << (i))
#define ABLE (~out & (IS_OPEN(0) | IS_OPEN(1) | IS_OPEN(2) | IS_OPEN(3) | IS_OPEN(4)))

inline fence() {
#ifndef NO_FENCE
    out = out | (IS_FIRST_ON_MACHINE(i) -> neighbours[i] & ~voters : 0)
#else
    skip
#endif
}

/* A death matters only as the word that breaks a tie, so it happens just in time. */
inline hear_of_death() {
    pick(i, others); out = out | (1 << i)
}

#define LEADS_MACHINE(i) (((i) < N && (neighbours[(i) % N] & ((1 << (i)) - 1)) == 0) << (i))
#define LEADERS (LEADS_MACHINE(0) | LEADS_MACHINE(1) | LEADS_MACHINE(2) | LEADS_MACHINE(3) | LEADS_MACHINE(4))

/* Sets `left` to the voters if they may go on. `highest` holds the machines' leaders meanwhile. */
inline count_machines() {
    highest = LEADERS;
    if
    :: COUNT(highest & ~others) > COUNT(highest & others) -> left = voters
    :: COUNT(highest & ~others) == COUNT(highest & others) ->
#ifdef FICKLE
       chosen = 0;
#endif
       if
       :: chosen == 0 -> pick(i, (highest & ~others)); chosen = neighbours[i]
       :: else
       fi;
       left = ((voters & chosen) != 0 -> voters : 0);
#ifdef NEVER_SMALLER
       assert(left == 0 || 2 * COUNT(ALL & ~others) >= N)
#endif
#ifdef COUNTS_RANKS
    :: COUNT(voters) > COUNT(others) -> left = voters
#endif
#ifdef TAKES_WORD
    :: COUNT(highest & ~others) == COUNT(highest & others) -> hear_of_death(); left = voters
#endif
    :: else
    fi;
    highest = 0
}

inline count_ranks() {
    if
    :: COUNT(voters) > COUNT(others) -> left = voters
    :: COUNT(voters) == COUNT(others) ->
#ifndef ANY_TIE
       hear_of_death();
#endif
       left = voters
    :: else
    fi
}

proctype coordinator(byte ballot) {
    byte voters, left, others, i, highest, view = ballot;

    /* The poll. */
    atomic {
        select(voters : 1 .. ALL);
        others = ALL;
        for (i : 0 .. N - 1) {
            others = others & ~(HAS(voters, i) -> neighbours[i] : 0)
        }
#ifdef WITNESS
        count_machines();
#else
        count_ranks();
#endif
        voters = left; others = 0; i = 0;
        left != 0
    }

    /* PREPARE. A voter fences, then reads its inbox, then promises. It may fence even if it cannot vote,
     * since it can itself be fenced just before. A refusal ends the ballot, as it does in the code. */
    do
    :: atomic { pick(i, left); fence() }
       d_step { HAS(ABLE, i) ->
                promised[i] = ballot;
#ifndef NO_ADOPTION
                if
                :: accepted_ballot[i] > highest ->
                   highest = accepted_ballot[i]; view = accepted_view[i]
                :: else
                fi;
#endif
                left = left & ~(1 << i); i = 0 }
    :: atomic { left == 0 -> left = voters; voters = 0; highest = 0; break }
    od;

    /* ACCEPT. */
    do
    :: atomic { pick(i, (left & ABLE));
                promised[i] = ballot; accepted_ballot[i] = ballot; accepted_view[i] = view;
                left = left & ~(1 << i); i = 0 }
    :: atomic { left == 0 ->
                assert(decided == 0 || decided == view);
#ifdef NEVER_DECIDES
                assert(false);
#endif
                decided = view; view = 0; break }
    od
}

/* Ranks are interchangeable here, so it is enough that each machine has a run of them. */
init {
    byte i, j, machine = 1;
    atomic {
        for (i : 1 .. N) {
            if
            :: i < N -> machine = machine | (1 << i)
            :: for (j : 0 .. N - 1) {
                   neighbours[j] = (HAS(machine, j) -> machine : neighbours[j])
               }
               machine = 1 << i
            fi
        }
        for (i : 1 .. BALLOTS) {
            run coordinator(i)
        }
        i = 0; j = 0; machine = 0
    }
}
