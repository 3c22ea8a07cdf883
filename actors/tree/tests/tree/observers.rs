use std::sync::{Arc, Mutex};

use crate::support::*;

async fn observed(
    sim: &Sim,
    mode: Mode,
) -> Outcome<(Cluster, Tree, impl Fn() -> Vec<String> + use<>)> {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let sink = heard.clone();
    let observer = move |tree: &str, change: &Change| {
        sink.lock().unwrap().push(format!("{tree} {} {:?}", utf8(&change.key), change.kind));
    };
    let (cluster, tree) =
        start(sim, 3, Trees::new("a").defaults(small(mode)).observer(Arc::new(observer))).await?;
    Ok((cluster, tree, move || std::mem::take(&mut *heard.lock().unwrap())))
}

#[sim::test(seeds = 1)]
async fn observers_hear_each_visible_write_once_and_in_order(sim: Sim) -> Outcome {
    let (cluster, tree, heard) = observed(&sim, Mode::Lww).await?;
    let mut open = tree.begin();
    open.prepare([Write::put("b", "2")]).await?;
    tree.write([Write::put("a", "1"), Write::delete("a")]).await?;
    assert_eq!(heard(), [r#"t a Put(b"1")"#, "t a Deleted"]);
    cluster.deactivate_all().await;
    open.commit().await?;
    assert_eq!(tree.replica().reap(Vec::new()).await?, 1);
    assert_eq!(heard(), [r#"t b Put(b"2")"#]);

    cluster.disk().of_grain(wal()).fail_next_write();
    assert!(tree.put("lost", "").await.is_err());
    assert_eq!(heard(), [""; 0]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn observers_hear_what_pushes_and_handoffs_bring(sim: Sim) -> Outcome {
    let (_cluster, tree, heard) = observed(&sim, Mode::OrSet).await?;
    let (_other, peer) = other_site(&sim, small(Mode::OrSet)).await?;
    peer.write([Write::add("s", "goes"), Write::add("s", "stays")]).await?;
    push(&peer, &tree).await?;
    assert_eq!(heard(), [r#"t s Added(b"goes")"#, r#"t s Added(b"stays")"#]);

    peer.write([Write::remove("s", "goes"), Write::add("s", "new")]).await?;
    seed(&peer, &tree, Vec::new()).await?;
    assert_eq!(heard(), [r#"t s Removed(b"goes")"#, r#"t s Added(b"new")"#]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn observers_hear_counters_change_by_amounts(sim: Sim) -> Outcome {
    let (_cluster, tree, heard) = observed(&sim, Mode::PnCounter).await?;
    tree.increment("n", 5).await?;
    let file = backup(&tree).await?;
    tree.increment("n", 2).await?;
    restore(&tree, &file).await?;
    tree.delete("n").await?;
    assert_eq!(
        heard(),
        ["t n Incremented(5)", "t n Incremented(2)", "t n Incremented(-2)", "t n Deleted"]
    );
    Ok(())
}
