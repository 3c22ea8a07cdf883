//! `/metrics` and `/healthz`, over plain HTTP.

use std::time::Duration;

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use grainery::{Client, storage::MEMBERSHIP_KEY};
use tokio::{net::TcpListener, time::timeout};
use tokio_util::sync::CancellationToken;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const STORAGE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn serve(listener: TcpListener, silo: Client, stopping: CancellationToken) {
    let node = silo.clone();
    let metrics = move || async move { ([(CONTENT_TYPE, OPEN_METRICS)], node.metrics().encode()) };
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(move || health(silo, stopping)));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "metrics are no longer served");
    }
}

/// Peers play no part: a site that is cut off from them still serves.
async fn health(silo: Client, stopping: CancellationToken) -> (StatusCode, &'static str) {
    if stopping.is_cancelled() {
        return (StatusCode::SERVICE_UNAVAILABLE, "stopping\n");
    }
    match timeout(STORAGE_TIMEOUT, silo.store().read(MEMBERSHIP_KEY)).await {
        Ok(Ok(_)) => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "storage is unavailable\n"),
    }
}
