use grainery_tree::limits::*;
use serde::{Deserialize, Serialize};

use crate::support::*;

#[sim::test(seeds = 2)]
async fn a_value_is_read_back_until_it_is_overwritten_or_deleted(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, TreeOptions::default()).await?;
    assert_eq!(tree.get("a").await?, None);
    assert_eq!(Tree::list(&cluster.client()).await?, [""; 0], "reading stores nothing");

    tree.put_many([("a", "1"), ("b", "2"), ("", ""), ("a", "3")]).await?;
    tree.checkpoint().await?;
    tree.delete("b").await?;
    tree.put("c", "4").await?;
    assert_eq!(text(&tree, "a").await?.unwrap(), "3");
    assert_eq!(tree.get_many(["b", "c", ""]).await?, [None, Some("4".into()), Some("".into())]);
    assert_eq!(contents(&tree).await?, ["=", "a=3", "c=4"]);
    assert_eq!(Tree::list(&cluster.client()).await?, ["t"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_version_names_its_write_and_never_runs_backwards(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, TreeOptions::default()).await?;
    tree.put("a", "1").await?;
    let first = tree.get_versioned("a").await?.unwrap();
    assert_eq!((first.origin, first.seq, first.expires_at), (tree.stats().await?.origin, 1, None));

    cluster.silos().into_iter().for_each(|silo| cluster.set_clock_behind(silo, MINUTE));
    tree.checkpoint().await?;
    cluster.deactivate_all().await;
    assert_eq!(tree.get_versioned("a").await?.unwrap(), first);
    tree.put_with_ttl("a", "2", MINUTE).await?;
    let second = tree.get_versioned("a").await?.unwrap();
    assert!(second.hlc > first.hlc && second.value == "2" && second.expires_at.is_some());
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_range_delete_takes_its_start_and_leaves_its_end(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..300, "x").await?;
    assert_eq!(tree.delete_range(key(10)..key(290)).await?, 280);
    assert_eq!(tree.delete_range(key(10)..key(290)).await?, 0);
    assert_eq!(tree.delete_range(key(5)..key(1)).await?, 0);
    assert_eq!(contents(&tree).await?, [loaded(0..10, "x"), loaded(290..300, "x")].concat());
    Ok(())
}

#[sim::test(seeds = 1)]
async fn typed_values_go_through_serde(sim: Sim) -> Outcome {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct City {
        people: u32,
    }
    let (_cluster, tree) = site(&sim, TreeOptions::default()).await?;
    let cities = tree.typed::<City>();
    cities.put("Oslo", &City { people: 700_000 }).await?;
    assert_eq!(cities.get("Oslo").await?, Some(City { people: 700_000 }));
    assert_eq!(
        cities.scan(..).try_collect::<Vec<_>>().await?,
        [("Oslo".into(), City { people: 700_000 })]
    );

    tree.put("Ys", "sunk").await?;
    assert!(matches!(cities.get("Ys").await, Err(TreeError::Codec(why)) if why.contains("Ys")));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn what_is_over_a_limit_is_refused_before_anything_is_written(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, TreeOptions::default()).await?;
    let (long, large) = (vec![1; MAX_KEY_BYTES + 1], vec![2; MAX_VALUE_BYTES + 1]);
    let many = std::iter::repeat_n(Write::put("k", ""), MAX_TRANSACTION_OPS + 1);
    let heavy = std::iter::repeat_n(Write::put("k", &large[1..]), 9);
    for refused in [
        tree.put(&long, "").await,
        tree.write([Write::put("fine", ""), Write::put("k", &large)]).await,
        tree.atomic(many).await,
        tree.atomic(heavy).await,
    ] {
        assert!(matches!(refused, Err(TreeError::TooLarge { .. })), "{refused:?}");
    }
    assert!(tree.stats().await?.vector.is_empty());
    for name in ["", " ", "a\0b", &"n".repeat(MAX_NAME_BYTES + 1)] {
        assert!(Tree::open(&cluster.client(), name).is_err());
    }

    tree.put(&long[1..], &large[1..]).await?;
    let (_other, copy) = other_site(&sim, TreeOptions::default()).await?;
    push(&tree, &copy).await?;
    copy.checkpoint().await?;
    assert!(copy.get(&long[1..]).await?.unwrap() == large[1..], "the largest write replicates");
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_node_that_has_stopped_says_so(sim: Sim) -> Outcome {
    let (cluster, _) = site(&sim, TreeOptions::default()).await?;
    let (silo, node) = (cluster.silos()[0], cluster.on(cluster.silos()[0]));
    cluster.stop(silo).await;
    assert_eq!(
        Tree::open(&node, "t").err(),
        Some(TreeError::Unavailable(grainery::Fault::Stopped))
    );
    Ok(())
}
