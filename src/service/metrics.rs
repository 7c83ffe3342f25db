//! What the service tells its operator: Prometheus metrics, and one log line for each request.

use std::time::Instant;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::handlers::{PROBE_PAUSE, Shared};
use crate::api::METHOD_NAMES;
use crate::authority::Caller;
use crate::{Result, wire};

type Labels = Vec<(&'static str, String)>;

pub(super) struct Metrics {
    registry: Registry,
    requests: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram, fn() -> Histogram>,
    pub watchers: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let (requests, watchers) = (Family::default(), Gauge::default());
        let seconds =
            Family::new_with_constructor((|| Histogram::new(exponential_buckets(0.0005, 4.0, 10))) as fn() -> _);
        let mut registry = Registry::with_prefix("section");
        registry.register("requests", "Requests answered, by method and outcome", requests.clone());
        registry.register("request_seconds", "Time taken to answer, by method", seconds.clone());
        registry.register("watchers", "Event streams that are open", watchers.clone());
        Self { registry, requests, seconds, watchers }
    }
}

impl Metrics {
    /// Only known words become labels, so that no client can make the metrics grow.
    pub(crate) fn observe<T>(&self, method: &str, caller: Option<&Caller>, began: Instant, outcome: &Result<T>) {
        let others = [wire::REGISTER, wire::ISSUE_CREDENTIAL, "commit", "propose", "snapshot", "content", "events"];
        let method = METHOD_NAMES.iter().copied().chain(others).find(|name| *name == method).unwrap_or("unknown");
        let (code, seconds) = (
            outcome.as_ref().map_or_else(|error| error.code().to_string(), |_| "ok".to_owned()),
            began.elapsed().as_secs_f64(),
        );
        self.requests.get_or_create(&vec![("method", method.to_owned()), ("code", code.clone())]).inc();
        self.seconds.get_or_create(&vec![("method", method.to_owned())]).observe(seconds);

        let (agent, installation) =
            caller.map(|caller| (caller.agent.to_string(), caller.installation.to_string())).unzip();
        match outcome {
            Err(error) if super::reply::status_of(error).is_server_error() => {
                tracing::error!(method, code, agent, installation, seconds, %error, "request")
            }
            // Each mount asks these all the time.
            Ok(_) if matches!(method, "get_sight" | "guard") => {}
            _ => tracing::info!(method, code, agent, installation, seconds, "request"),
        }
    }
}

pub(super) async fn render(State(service): Shared) -> impl IntoResponse {
    service.admission.slow_a_flood(PROBE_PAUSE).await;
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &service.metrics.registry);
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
