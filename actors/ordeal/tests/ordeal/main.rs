//! Runs the simulation: the seeds that have failed before, and some that have not.

use std::{num::NonZeroUsize, thread, time::Duration};

use grainery_ordeal::{Seeds, Sweep, Trial};
use grainery_runtime::GrainId;
use grainery_sim::{Point, Sim};
use grainery_tree::{Tree, Trees, TxStatus, Write};

fn sweep(seeds: &str, threads: NonZeroUsize) -> (String, Option<String>) {
    let (seeds, replay) = (seeds.parse().unwrap(), "grainery sim --seeds".into());
    let (sweep, mut out) =
        (Sweep { seeds, threads, keep_going: false, trace: false, replay }, Vec::new());
    let complaint = sweep.run(&mut out).unwrap().complaint();
    (String::from_utf8(out).unwrap(), complaint)
}

fn passes(seeds: &str) {
    let (out, complaint) = sweep(seeds, thread::available_parallelism().unwrap());
    assert_eq!(complaint, None, "{out}");
}

#[test]
fn every_seed_that_ever_failed_passes() {
    let lines = include_str!("failed-seeds.txt").lines();
    let seeds: Vec<_> =
        lines.flat_map(|line| line.split('#').next().unwrap().split_whitespace()).collect();
    assert!(!seeds.is_empty());
    seeds.into_iter().for_each(passes);
}

#[test]
fn the_first_seeds_pass() {
    passes("0..40");
}

#[test]
fn the_output_is_the_same_on_any_number_of_threads() {
    let [one, three] = [1, 3].map(|threads| sweep("100..106", threads.try_into().unwrap()).0);
    assert_eq!(one, three);
    let expected =
        (100..106).map(|seed| format!("seed {seed} {:016x} ok\n", Trial::run(seed).hash()));
    assert_eq!(one, expected.collect::<String>());
}

#[test]
fn a_shrunk_seed_has_only_the_faults_that_it_names() {
    let faults = |seed: &str| {
        Trial::run(seed.parse::<grainery_sim::Seed>().unwrap()).faults().lines().count()
    };
    assert_eq!([faults("3:"), faults("3:2")], [0, 1]);
}

#[test]
fn seeds_are_a_range_or_one_seed() {
    assert_eq!("5..8".parse(), Ok(Seeds::from(5..8)));
    assert_eq!(" 5 ".parse(), Ok(Seeds::from(5..6)));
    for bad in ["", "8..5", "5..5", "5..", "-1", "five", "5..=8", "18446744073709551615"] {
        assert!(bad.parse::<Seeds>().unwrap_err().to_string().contains("0..100"), "{bad}");
    }
}

/// Seed 7136, staged: the decision's row is stored, but the log has yet to hear so.
#[grainery_sim::test(seeds = 2)]
async fn a_transaction_that_is_said_to_be_committed_can_be_read(sim: Sim) {
    let cluster = sim.cluster().with(|silo| Trees::new("a").install(silo)).start().await.unwrap();
    let tree = Tree::open(&cluster.client(), "t").unwrap();
    let mut transaction = tree.begin();
    transaction.prepare([Write::put("key", "value")]).await.unwrap();
    let id = transaction.id();

    let hold =
        cluster.hold(GrainId { kind: "tree.wal".into(), key: "t".into() }, Point::AfterWrite);
    let commit = tokio::spawn(transaction.commit());
    hold.reached().await;
    let read = async {
        assert_eq!(tree.transaction_status(id).await, Ok(TxStatus::Committed));
        assert_eq!(tree.get("key").await, Ok(Some("value".into())));
    };
    let release = async {
        sim.advance(Duration::from_secs(1)).await;
        hold.release();
    };
    tokio::join!(read, release);
    assert_eq!(commit.await.unwrap(), Ok(()));
}
