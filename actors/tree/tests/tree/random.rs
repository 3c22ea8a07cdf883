//! Random work, compared with a plain map.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::*;

#[sim::test(seeds = 6)]
async fn a_tree_behaves_as_a_sorted_map(sim: Sim) -> Outcome {
    let mut dice = sim.dice();
    let options = TreeOptions {
        leaf_bytes: *dice.pick(&[1, 60, 2000]),
        checkpoint_bytes: *dice.pick(&[1, 5000, 1 << 20]),
        wal_max_bytes: *dice.pick(&[2000, 1 << 20]),
        reap_interval: Some(SECOND),
        ..TreeOptions::default()
    };
    let (cluster, tree) = site(&sim, options).await?;
    let mut map = BTreeMap::new();
    for step in 0..120 {
        let (at, value) = (dice.range(0..60), step.to_string().repeat(dice.range(0..20)));
        let keys = at..at + dice.range(1..12);
        match dice.range(0..20) {
            0..8 => {
                load(&tree, keys.clone(), &value).await?;
                map.extend(keys.map(|n| (key(n), value.clone())));
            }
            8..11 => {
                let gone = map.extract_if(key(keys.start)..key(keys.end), |_, _| true).count();
                assert_eq!(tree.delete_range(key(keys.start)..key(keys.end)).await?, gone as u64);
            }
            11..16 => assert_eq!(text(&tree, &key(at)).await?.as_ref(), map.get(&key(at))),
            16 => tree.checkpoint().await?,
            17 => cluster.deactivate_all().await,
            18 => sim.advance(2 * SECOND).await,
            _ => assert_eq!(
                contents(&tree).await?,
                Vec::from_iter(map.iter().map(|(k, v)| format!("{k}={v}")))
            ),
        }
    }
    cluster.restart_all().await?;
    assert_eq!(contents(&tree).await?, Vec::from_iter(map.iter().map(|(k, v)| format!("{k}={v}"))));
    Ok(())
}

#[sim::test(seeds = 6)]
async fn chaos_loses_no_write_and_tears_no_transaction(sim: Sim) -> Outcome {
    let options = TreeOptions {
        checkpoint_bytes: 4096,
        wal_max_bytes: 4096,
        leaf_bytes: 200,
        ..TreeOptions::default()
    };
    let (cluster, tree) = site(&sim, options).await?;
    let write = async {
        let mut acknowledged = BTreeSet::new();
        for round in 0..40 {
            let together = (0..8).map(|n| Write::put(format!("together {n}"), round.to_string()));
            let writes = together.chain([Write::put(key(round), "x".repeat(round % 2 * 1000))]);
            if tree.atomic(writes).await.is_ok() {
                acknowledged.insert(key(round));
            }
            sim.advance(SECOND).await;
        }
        acknowledged
    };
    let read = async {
        for _ in 0..40 {
            let scan = tree
                .scan(KeyRange::prefix("together"))
                .map_ok(|entry| entry.value.bytes().cloned());
            let many = tree.get_many((0..8).map(|n| format!("together {n}")));
            for values in [scan.try_collect::<Vec<_>>().await, many.await].into_iter().flatten() {
                assert!(
                    values.len() % 8 == 0 && values.iter().all(|value| *value == values[0]),
                    "{values:?}"
                );
            }
            sim.advance(SECOND).await;
        }
    };
    let (acknowledged, ()) = sim.chaos().during(async { tokio::join!(write, read) }).await?;

    assert!(!acknowledged.is_empty());
    assert!(tree.get_many(&acknowledged).await?.iter().all(Option::is_some));
    sim.advance(6 * MINUTE).await;
    tree.put("last", "").await?;
    tree.checkpoint().await?;
    let stats = tree.stats().await?;
    assert_eq!((stats.transactions, stored(&cluster, PAGES).await?.len()), (0, stats.leaves));
    Ok(())
}
