//! Tests of the console's forms, which are posted as a browser would post them.

use serde_json::json;

use crate::client::{Api, Response, encoded, fill, numbers};
use crate::common::{Broker, Headers, Stomp};

fn post(api: &Api, path: &str, fields: Headers) -> Response {
    let pairs = fields.iter().map(|(name, value)| format!("{name}={}", encoded(value)));
    let body = pairs.collect::<Vec<_>>().join("&");
    let form = [("content-type", "application/x-www-form-urlencoded")];
    let response = api.try_call("POST", path, &form, body.as_bytes()).unwrap();
    // An action that takes a while answers with a form, which is posted until the action has ended.
    match response.text().split("action=\"job?").nth(1).and_then(|rest| rest.split('"').next()) {
        Some(query) => post(api, &format!("/job?{query}"), &[]),
        None => response,
    }
}

#[track_caller]
fn expect(response: Response, status: u16, words: &str) {
    let page = response.text().replace("&quot;", "'");
    assert!(response.status == status && page.contains(words), "{}: {page}", response.status);
}

const YES: (&str, &str) = ("confirmed", "yes");

#[test]
fn every_form_refuses_fields_that_it_would_ignore() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    fill(&broker, "q", 2, &[]);
    for path in ["/send?", "/act?name=q&verb=purge&", "/create?", "/close?id=1&", "/forget?name=n&"]
    {
        expect(post(&api, &format!("{path}limit=1"), &[]), 400, "query parameter 'limit'");
        expect(post(&api, path, &[("limit", "1")]), 400, "body field 'limit'");
    }
    let cases: [(_, Headers, _); 10] = [
        ("verb=purge", &[YES, ("selector", "n=1")], "`selector`"),
        ("verb=purge", &[YES, ("text", "a")], "`text`"),
        ("verb=purge&group=1", &[YES], "`group`"),
        ("verb=destroy&state=delayed", &[YES], "`state`"),
        ("verb=purge", &[YES, ("id", "ID:ferrymq-1-1")], "`id`"),
        ("verb=delete", &[YES, ("scope", "all"), ("to", "r")], "`to`"),
        ("verb=delete&selector=n%3D1", &[YES, ("scope", "all")], "as a body field"),
        ("verb=delete", &[YES, ("scope", "all"), ("scope", "ticked")], "twice"),
        ("verb=delete", &[YES, ("scope", "some")], "not ticked or all"),
        ("verb=purge&subscription=1", &[YES], "either"),
    ];
    for (query, fields, words) in cases {
        expect(post(&api, &format!("/act?name=q&{query}"), fields), 400, words);
    }
    expect(post(&api, "/act?name=q&verb=purge", &[("confirmed", "no")]), 200, "Purge q?");
    assert_eq!(api.texts("q"), numbers(0..2));
}

#[test]
fn the_send_form_reads_a_name_as_a_client_would() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let send = |kind, to| post(&api, "/send", &[("kind", kind), ("to", to), ("body", "x")]);
    for (kind, to) in
        [("queue", "/queue/orders"), ("topic", "queue://orders"), ("queue", " orders ")]
    {
        expect(send(kind, to), 200, "to /queue/orders.");
    }
    let mut subscriber = Stomp::consumer(&broker, "/topic/prices", &[]);
    for (kind, to) in [("queue", "/topic/prices"), ("topic", "/topic/prices"), ("topic", "prices")]
    {
        expect(send(kind, to), 200, "to /topic/prices.");
        assert_eq!(subscriber.receive().text(), "x");
    }
    expect(send("queue", " "), 400, "empty name");
    expect(send("queue", "/queue/ orders"), 400, "white space");
    expect(send("queue", "prices::audit"), 400, "names a subscription");
    expect(send("Topic", "prices"), 400, "not queue or topic");
    assert_eq!(api.column("queues", "name"), json!(["orders"]));
    assert_eq!(api.depth("orders"), 3);
}

#[test]
fn the_send_button_of_an_oddly_named_queue_reaches_that_queue() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    for name in ["a,b", "a::b", " a", "a ", "/queue/a", "50%"].map(encoded) {
        Stomp::connect(&broker).send(&format!("/queues/{name}"), &[], "first");
        let page = api.call("GET", &format!("/queue?name={name}"), "");
        let link = page.text().split("href=\"send?to=").nth(1).unwrap().split('"').next().unwrap();
        let to = percent_encoding::percent_decode_str(link).decode_utf8().unwrap();
        expect(post(&api, "/send", &[("to", &to)]), 200, "Sent");
        assert_eq!(api.depth(&name), 2, "{to}");
    }
}

#[test]
fn the_send_form_keeps_every_header_line() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let lines = "a: 1\r\nproperty-types: a=int\r\nack: 2\r\nproperty-types: ack=long";
    expect(post(&api, "/send", &[("to", "q"), ("headers", lines)]), 200, "Sent");
    expect(post(&api, "/send", &[("to", "q"), ("headers", "a: 1\na: 2")]), 400, "two values");
    let expected = json!([[
        {"name": "a", "type": "int", "value": 1},
        {"name": "ack", "type": "long", "value": 2},
    ]]);
    assert_eq!(api.column("queues/q/messages", "properties"), expected);
}

#[test]
fn the_move_and_create_forms_create_no_unintended_queue() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.send("q", "", "moves");
    let move_to = |to, create| {
        let fields = [YES, ("scope", "all"), ("to", to), ("create", create)];
        post(&api, "/act?name=q&verb=move", &fields)
    };
    expect(move_to(" ", "dst"), 400, "empty name");
    expect(move_to("other", "dst"), 200, "Create the queue other?");
    expect(move_to("dst ", "dst"), 200, "Moved 1 message to the new queue dst.");
    for name in ["new ", "/queue/new"] {
        expect(post(&api, "/create", &[("name", name)]), 200, "Created");
    }
    expect(post(&api, "/create", &[("name", "/topic/t")]), 400, "not one queue");
    assert_eq!(api.column("queues", "name"), json!(["dst", "new", "q"]));
    assert_eq!(api.texts("dst"), ["moves"]);
}
