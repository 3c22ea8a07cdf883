use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use grainery::Result;
use grainery_sim::{self as sim, Cluster, LinkError, Sim};

use crate::fixtures::*;

/// Two sites. The west notes each request, and answers `slow` only after ten seconds.
async fn sites(sim: &Sim) -> Result<(Cluster, Cluster)> {
    let east = sim.cluster().name("east").start().await?;
    let west = sim.cluster().name("west").silos(2).service(Diary::default());
    let west = west.serve(|client, from, request| async move {
        client.service::<Diary>().unwrap().write(request.escape_ascii().to_string());
        if request == "slow" {
            tokio::time::sleep(10 * SECOND).await;
        }
        format!("{from} reached {}", client.id()).into()
    });
    Ok((east, west.start().await?))
}

async fn ask(east: &Cluster, request: impl Into<Bytes>) -> std::result::Result<Bytes, LinkError> {
    east.links().timeout(20 * SECOND).request("west", request.into()).await
}

async fn ask_numbers(east: &Cluster) -> Vec<String> {
    let numbers: Vec<_> = (10..50).map(|n| n.to_string()).collect();
    for number in numbers.clone() {
        let east = east.clone();
        tokio::spawn(async move { ask(&east, number).await });
    }
    tokio::time::sleep(MINUTE).await;
    numbers
}

#[sim::test]
async fn requests_keep_to_one_silo_until_it_dies(sim: Sim) -> Result<()> {
    let (east, west) = sites(&sim).await?;
    let replies = join_all((0..10).map(|_| ask(&east, "hi"))).await;
    assert!(replies.iter().all(|reply| *reply == replies[0]));
    let reached = |silo: &_| replies[0] == Ok(format!("east reached {silo}").into());
    let first = west.silos().into_iter().find(reached).unwrap();

    let (reply, ()) = tokio::join!(ask(&east, "slow"), async {
        sim.advance(SECOND).await;
        west.kill(first);
    });
    assert_eq!(reply, Err(LinkError::Broken));
    assert_eq!(ask(&east, "hi").await.unwrap(), format!("east reached {}", west.silos()[0]));
    west.power_cut();
    assert_eq!(ask(&east, "hi").await, Err(LinkError::Unreachable));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_cluster_that_is_missing_or_serves_nothing_is_unreachable(sim: Sim) -> Result<()> {
    let (_, west) = sites(&sim).await?;
    for name in ["east", "north"] {
        assert_eq!(west.links().request(name, Bytes::new()).await, Err(LinkError::Unreachable));
    }
    Ok(())
}

#[sim::test]
async fn the_round_trip_outlasts_healing_and_a_delay_does_not(sim: Sim) -> Result<()> {
    let (east, west) = sites(&sim).await?;
    let round_trip = async || {
        let began = sim.elapsed();
        ask(&east, "hi").await.unwrap();
        (sim.elapsed() - began).as_millis()
    };
    assert!((8..=12).contains(&round_trip().await));
    sim.between(&east, &west).round_trip(Duration::from_millis(100));
    sim.one_way(&east, &west).delay(SECOND);
    assert!((1098..=1102).contains(&round_trip().await));
    sim.heal();
    assert!((98..=102).contains(&round_trip().await));
    Ok(())
}

#[sim::test]
async fn healing_one_way_leaves_the_other_cut(sim: Sim) -> Result<()> {
    let (east, west) = sites(&sim).await?;
    sim.partition(&east, &west);
    assert_eq!(ask(&east, "lost").await, Err(LinkError::Timeout));
    sim.one_way(&east, &west).heal();
    assert_eq!(ask(&east, "unanswered").await, Err(LinkError::Timeout));
    sim.between(&east, &west).heal();
    assert!(ask(&east, "answered").await.is_ok());
    assert_eq!(diary(&west), ["unanswered", "answered"]);
    Ok(())
}

#[sim::test]
async fn requests_arrive_in_order_even_after_a_hold(sim: Sim) -> Result<()> {
    let (east, west) = sites(&sim).await?;
    sim.between(&east, &west).hold();
    let sent = ask_numbers(&east).await;
    assert!(diary(&west).is_empty());
    sim.heal();
    sim.settle().await;
    assert_eq!(diary(&west), sent);
    Ok(())
}

#[sim::test]
async fn reordering_shuffles_and_loses_nothing(sim: Sim) -> Result<()> {
    let (east, west) = sites(&sim).await?;
    sim.between(&east, &west).reorder(0.5);
    let sent = ask_numbers(&east).await;
    let mut arrived = diary(&west);
    assert_ne!(arrived, sent);
    arrived.sort();
    assert_eq!(arrived, sent);
    Ok(())
}

#[sim::test]
async fn duplication_runs_the_handler_twice(sim: Sim) -> Result<()> {
    let (east, west) = sites(&sim).await?;
    sim.between(&east, &west).duplicate(1.0);
    assert_eq!(2 * ask_numbers(&east).await.len(), diary(&west).len());
    Ok(())
}

#[sim::test]
async fn loss_takes_some_requests(sim: Sim) -> Result<()> {
    let (east, west) = sites(&sim).await?;
    sim.between(&east, &west).lose(0.5);
    let sent = ask_numbers(&east).await.len();
    assert!((1..sent).contains(&diary(&west).len()));
    Ok(())
}
