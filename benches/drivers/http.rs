//! A load generator that sends and receives non-persistent messages over HTTP. It prints a report
//! in the format of `ferrymq perf --json`.
//!
//! Eight connections each send one message per request. One connection receives up to 100 messages
//! per request, and acknowledges them.

mod tracker;

use std::error::Error;
use std::thread;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use serde_json::{Value, json};
use tracker::{Timing, Tracker};
use ureq::Agent;

const SENDERS: usize = 8;

type DriverResult<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Parser)]
struct Options {
    api: Api,
    /// The broker's HTTP address, such as <http://localhost:8161>.
    url: String,
    queue: String,
    #[command(flatten)]
    timing: Timing,
}

#[derive(Clone, Copy, ValueEnum)]
enum Api {
    Ferrymq,
    Rabbitmq,
}

fn main() {
    let options = &Options::parse();
    let tracker = &Tracker::new(options.timing, SENDERS);
    thread::scope(|scope| {
        for sender in 0..SENDERS {
            scope.spawn(move || tracker.record_error(send_all(options, tracker, sender)));
        }
        tracker.record_error(receive_all(options, tracker));
    });
    tracker.report();
}

fn send_all(options: &Options, tracker: &Tracker, sender: usize) -> DriverResult<()> {
    let (Options { api, url, queue, .. }, agent) = (options, agent());
    while tracker.is_sending() {
        let Some(body) = tracker.next_body(sender) else {
            thread::sleep(Duration::from_millis(1));
            continue;
        };
        let response = match api {
            Api::Ferrymq => {
                let url = format!("{url}/api/queues/{queue}/messages?persistent=false");
                agent.post(url).content_type("text/plain").send(body)
            }
            Api::Rabbitmq => agent.post(format!("{url}/api/exchanges/%2F/amq.default/publish")).send_json(
                json!({"routing_key": queue, "properties": {}, "payload": body, "payload_encoding": "string"}),
            ),
        };
        // The client reuses the connection only after the response has been read.
        response?.body_mut().read_to_vec()?;
    }
    tracker.finish_sender();
    Ok(())
}

fn receive_all(options: &Options, tracker: &Tracker) -> DriverResult<()> {
    let (Options { api, url, queue, .. }, agent) = (options, agent());
    let check = |messages: &Value, body: &str| {
        let mut messages = messages.as_array().into_iter().flatten();
        messages.try_for_each(|message| {
            tracker.record_received(
                message.pointer(body).and_then(Value::as_str).unwrap_or_default().as_bytes(),
            )
        })
    };
    while !tracker.is_done() {
        match api {
            Api::Ferrymq => {
                let request =
                    agent.post(format!("{url}/api/queues/{queue}/receive?max=100&wait=50ms"));
                let batch: Value = request.send_empty()?.body_mut().read_json()?;
                check(&batch["messages"], "/body/content")?;
                if let Some(receipt) = batch["receipt"].as_str() {
                    let request = agent.post(format!("{url}/api/receipts/{receipt}/ack"));
                    request.send_empty()?.body_mut().read_to_vec()?;
                }
            }
            Api::Rabbitmq => {
                let request = agent.post(format!("{url}/api/queues/%2F/{queue}/get"));
                let parameters =
                    json!({"count": 100, "ackmode": "ack_requeue_false", "encoding": "auto"});
                check(&request.send_json(parameters)?.body_mut().read_json()?, "/payload")?;
            }
        }
    }
    Ok(())
}

/// Returns an HTTP client that ignores any proxy set in the environment.
fn agent() -> Agent {
    Agent::config_builder().proxy(None).build().into()
}
