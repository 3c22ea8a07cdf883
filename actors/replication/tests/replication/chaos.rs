//! The promises that matter most, on three sites of three silos, while faults strike all of them.

use std::cell::Cell;

use futures::future::join_all;
use grainery_tree::model::Chunk;

use crate::support::*;

const SITES: [&str; 3] = ["a", "b", "c"];
const SPAN: Duration = Duration::from_secs(40);

async fn start(sim: &Sim, mode: Mode) -> Outcome<(Sites, Tap)> {
    let tap = Tap::default();
    let sites = trio(sim, forgetful(mode)).silos(3).configure_with_link(tap.everywhere());
    Ok((sites.start().await?, tap))
}

async fn under_chaos<T>(sim: &Sim, workload: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    sim.chaos().faults(9).over(SPAN).during(workload).await?
}

/// Repeats something that is safe to repeat, until the faults let it through.
async fn insist<T, E>(sim: &Sim, attempt: impl AsyncFn() -> Result<T, E>) -> T {
    loop {
        match attempt().await {
            Ok(outcome) => return outcome,
            Err(_) => sim.advance(SECOND).await,
        }
    }
}

#[sim::test(seeds = 3)]
async fn a_reseed_removes_what_was_deleted_and_keeps_what_was_never_sent(sim: Sim) -> Outcome {
    let mode = MODES[sim.seed() as usize % 3];
    let (sites, tap) = start(&sim, mode).await?;
    sites.t("a").write((0..40).map(|n| insert(mode, &key(n)))).await?;
    sites.agree().await?;
    tap.isolate("c");
    let workload = async {
        insist(&sim, async || sites.t("a").delete_range(KeyRange::new(key(0), key(20))).await)
            .await;
        insist(&sim, async || sites.t("b").delete_range(KeyRange::new(key(20), key(39))).await)
            .await;
        insist(&sim, async || sites.t("c").write([insert(mode, "unsent")]).await).await;
        for site in ["a", "b"] {
            insist(&sim, async || outrun_log(&sites.t(site)).await).await;
        }
        sim.advance(5 * SECOND).await;
        tap.open();
        Ok(())
    };
    under_chaos(&sim, workload).await?;
    sites.agree().await?;
    assert_eq!(keys_of(&sites.t("c")).await?, [key(39), "unsent".into()]);
    assert_eq!(sites.replicator("c").phase(T).await?, Phase::LiveIncremental);
    Ok(())
}

#[sim::test(seeds = 3)]
async fn a_site_that_returns_empty_erases_nothing_and_its_new_writes_count(sim: Sim) -> Outcome {
    let (sites, _) = start(&sim, Mode::Lww).await?;
    load(&sites.t("a"), 0..30).await?;
    load(&sites.t("c"), 30..60).await?;
    sites.agree().await?;
    sites.cluster("c").lose_disk().await?;
    let workload = async {
        for n in 60..70 {
            insist(&sim, async || load(&sites.t("c"), n..n + 1).await).await;
            sim.advance(3 * SECOND).await;
        }
        Ok(())
    };
    under_chaos(&sim, workload).await?;
    sites.agree().await?;
    assert_eq!(keys_of(&sites.t("a")).await?, (0..70).map(key).collect::<Vec<_>>());
    Ok(())
}

#[sim::test(seeds = 3)]
async fn no_reader_sees_part_of_an_atomic_write_while_sites_are_reseeded(sim: Sim) -> Outcome {
    let (sites, _) = start(&sim, Mode::Lww).await?;
    let spread = [0, 30, 59].map(|n| format!("{}+", key(n)));
    load(&sites.t("a"), 0..60).await?;
    sites.agree().await?;
    let (end, reads, reseeds) = (sim.elapsed() + SPAN, Cell::new(0), Cell::new(0));

    let write = async |site: &str| {
        let (tree, mut dice) = (sites.t(site), sim.dice());
        while sim.elapsed() < end {
            let value = format!("{site} at {:?}", sim.elapsed());
            let mut transaction = tree.begin();
            for key in &spread {
                let _failure_aborts_it = transaction.prepare([Write::put(key, &value)]).await;
                sim.advance(dice.millis(0..800)).await;
            }
            let _either_way = transaction.commit().await;
        }
    };
    let read = async |site: &str| {
        while sim.elapsed() < end {
            if let Ok(values) = sites.t(site).get_many(&spread).await {
                assert!(values.iter().all(|value| *value == values[0]), "{site}: {values:?}");
                reads.set(reads.get() + 1);
            }
            sim.advance(200 * MS).await;
        }
    };
    let reseed = async {
        for (site, source) in [("b", "a"), ("c", "b"), ("a", "c")].into_iter().cycle() {
            reseeds.set(reseeds.get() + u32::from(sites.seed(site, source).await.is_ok()));
            sim.advance(2 * SECOND).await;
            if sim.elapsed() >= end {
                break;
            }
        }
    };
    let (writers, readers) = (SITES.map(&write), SITES.map(&read));
    let workload = async { Ok(tokio::join!(join_all(writers), join_all(readers), reseed)) };
    under_chaos(&sim, workload).await?;
    sim.note(format_args!("{reads:?} reads, {reseeds:?} re-seeds"));
    assert!(reads.get() > 20);
    assert_eq!(sites.agree().await?.len(), 63);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn streams_that_end_early_pin_nothing(sim: Sim) -> Outcome {
    let (sites, tap) = start(&sim, Mode::Lww).await?;
    tap.isolate("c");
    load(&sites.t("a"), 0..60).await?;
    outrun_log(&sites.t("a")).await?;
    tap.open();
    tap.on_chunk(|chunk| Chunk::decode(&chunk).unwrap().trailer.is_none().then_some(chunk));
    sim.chaos().faults(9).over(SPAN).run().await?;
    sim.until(5 * MINUTE, async || tap.chunk_times().len() > 10).await?;
    assert!(insist(&sim, async || sites.t("c").stats().await).await.vector.is_empty());
    assert_eq!(sites.t("c").get(key(0)).await, Err(TreeError::Bootstrapping));

    tap.open();
    sites.agree().await?;
    assert_eq!(keys_of(&sites.t("c")).await?.len(), 60);
    Ok(())
}
