//! `ferrymq reload`.

use crate::common::{Broker, ferrymq};

#[test]
fn the_command_says_how_the_reload_went() {
    let broker = Broker::start();
    for (settings, code, words) in [
        ("[[queue]]\nname = 'q'", 0, "reloaded /"),
        ("nonsense = 1", 1, "error: nothing was changed: "),
        ("in_memory = true", 1, "these settings need a restart: in_memory"),
    ] {
        broker.write_settings(settings);
        let api = format!("--api=http://{}", broker.http);
        let output = ferrymq().args(["reload", &api]).output().unwrap();
        let text =
            String::from_utf8(if code == 0 { output.stdout } else { output.stderr }).unwrap();
        assert!(output.status.code() == Some(code) && text.contains(words), "{settings}: {text}");
        assert_eq!(broker.json("/api/queues/q")["name"], "q");
    }
}
