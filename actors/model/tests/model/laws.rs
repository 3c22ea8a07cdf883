use std::{collections::BTreeMap, time::Duration};

use grainery_model::*;
use proptest::prelude::*;

use crate::sites::*;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn merging_is_commutative_associative_and_idempotent(
        History { sites: [a, b, c], .. } in histories(),
    ) {
        prop_assert_eq!(a.merge(&b).state(), b.merge(&a).state());
        prop_assert_eq!(a.merge(&b).merge(&c).state(), a.merge(&b.merge(&c)).state());
        prop_assert_eq!(a.merge(&a).state(), a.state());
    }

    #[test]
    fn a_vector_that_shares_a_base_behaves_as_one_that_does_not(numbers: [[Option<u8>; 4]; 3]) {
        let [base, a, b] = numbers.map(|numbers| -> Vector {
            let origins = (0..).map(|incarnation| Origin { site: SiteId(0), incarnation });
            origins.zip(numbers.map(|seq| u64::from(seq.unwrap_or(0) % 3))).collect()
        });
        let base = Base::from(base);
        let highest: Vector = a.iter().chain(b.iter()).collect();
        let lefts = [base.share(&a), base.share(&a), a.clone()];
        for (mut left, right) in lefts.into_iter().zip([base.share(&b), b.clone(), base.share(&b)]) {
            prop_assert_eq!((&left, left.covers(&right)), (&a, highest == a));
            left.join(&right);
            prop_assert_eq!(&left, &highest);
        }
    }

    #[test]
    fn merging_states_equals_exchanging_records(History { mode, sites: [a, b, _] } in histories()) {
        let mut pulled = a.clone();
        pulled.pull(mode, &b.log);
        prop_assert_eq!(pulled.state(), a.merge(&b).state());
    }

    #[test]
    fn records_offered_in_any_order_and_twice_give_one_state(
        History { mode, sites: [a, b, c] } in histories(),
        order in prop::collection::vec(any::<prop::sample::Index>(), 0..100),
    ) {
        let (frames, mut site) = ([&c.log[..], &a.log, &b.log].concat(), Site::default());
        for index in order.iter().filter(|_| !frames.is_empty()) {
            prop_assert!(matches!(site.admit(mode, index.get(&frames)), None | Some(Stop::Gap)));
        }
        site.pull(mode, &frames);
        prop_assert_eq!(site.state(), a.merge(&b).merge(&c).state());
    }

    #[test]
    fn patches_joined_in_any_runs_equal_their_writes_one_by_one(
        History { mode, sites: [a, ..] } in histories(),
        (stored, run) in (0..20_usize, 1..5_usize),
    ) {
        let (older, newer) = a.log.split_at(stored.min(a.log.len()));
        let (mut site, mut joined) = (Site::default(), BTreeMap::<_, Patch>::new());
        site.pull(mode, older);
        for frames in newer.chunks(run) {
            let mut patches = BTreeMap::<_, Patch>::new();
            for frame in frames {
                site.ledger.apply(frame, |op, stamp| {
                    patches.entry(op.key.clone()).or_default().record(mode, op, stamp);
                });
            }
            for (key, later) in patches {
                let earlier = joined.remove(&key).unwrap_or_default();
                joined.insert(key, earlier.then(mode, later));
            }
        }
        let mut packer = Packer::new(mode, usize::MAX);
        site.rows.iter().for_each(|(key, row)| packer.push(key, row));
        let rows = Rows::new(mode, packer.finish().pop(), joined.into_iter().collect());
        prop_assert_eq!(rows.collect::<Table>(), a.rows);
    }
}

/// Two sites that agree on a first write, and then each make one unseen by the other.
fn concurrently(mode: Mode, first: i8, earlier: Option<i8>, later: Option<i8>) -> Row {
    let write = |site: &mut Site, at, now, value| {
        let ops = site.op(mode, 0, value, Millis::NEVER);
        site.write(mode, at, now, Record::Write(Ops(&ops)));
    };
    let mut a = Site::default();
    write(&mut a, 0, 1, Some(first));
    let mut b = a.clone();
    write(&mut b, 1, 2, earlier);
    write(&mut a, 0, 3, later);
    a.merge(&b).rows.into_values().next().unwrap_or_default()
}

#[test]
fn the_later_of_two_values_wins_and_so_does_a_later_delete() {
    let value = |earlier, later| {
        Some(concurrently(Mode::Lww, 1, earlier, later).into_live(|| Millis(0))?.value?[0])
    };
    assert_eq!(
        [value(Some(2), Some(3)), value(None, Some(3)), value(Some(2), None)],
        [Some(3), Some(3), None]
    );
}

#[test]
fn a_removal_spares_the_addition_that_it_did_not_see() {
    assert!(!concurrently(Mode::OrSet, 0, Some(0), None).is_empty());
    assert!(concurrently(Mode::OrSet, 0, None, None).is_empty());
}

#[test]
fn a_counters_delete_clears_what_it_saw_and_only_once() {
    let value =
        |earlier, later| concurrently(Mode::PnCounter, 10, earlier, later).counter(Millis(0));
    assert_eq!(
        [value(Some(2), Some(-3)), value(Some(2), None), value(None, None)],
        [Some(9), Some(2), None]
    );
}

#[test]
fn the_gate_refuses_a_clock_far_ahead_and_a_commit_without_its_prepares() {
    let (mut author, tx) = (Site::default(), TxId { began: Millis(0), nonce: 0 });
    author.write(Mode::Lww, 0, 9000, Record::Prepare(tx, Ops(&[])));
    author.write(Mode::Lww, 0, 9000, Record::Commit(tx, 1));

    let mut site = Site::default();
    let early = site.ledger.admit(&author.log[0], Millis(1000), Duration::from_secs(5), |_, _| {});
    assert!(matches!(early.stop, Some(Stop::ClockAhead { by, .. }) if by.as_secs() == 8));
    assert_eq!(site.ledger, Ledger::default());

    site.pull(Mode::Lww, &author.log[..1]);
    site.write(Mode::Lww, 1, 0, Record::Abort(tx));
    assert_eq!(site.admit(Mode::Lww, &author.log[1]), Some(Stop::NeedsSnapshot));
}
