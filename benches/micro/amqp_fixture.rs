//! Two AMQP transports that are connected in memory, with one link that has credit for one batch.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use divan::black_box;
use ferrymq_amqp::codec::Attach;
use ferrymq_amqp::transport::{Config, Event, LinkId, Login, SendOptions, Transport};
use ferrymq_jms::Output;

use crate::samples::BATCH;

pub(crate) struct AmqpFixture {
    sender: Endpoint,
    receiver: Endpoint,
}

struct Endpoint {
    transport: Transport,
    input: BytesMut,
    output: Output,
    link: Option<LinkId>,
}

impl AmqpFixture {
    pub(crate) fn new() -> Self {
        let endpoint =
            |transport, output| Endpoint { transport, input: BytesMut::new(), output, link: None };
        let mut output = Output::default();
        let dialled = Transport::dial(Config::new("sender"), Login::Anonymous, &mut output);
        let accepted = Transport::accept(Config::new("receiver"), &["ANONYMOUS"]);
        let mut fixture = Self {
            sender: endpoint(dialled, output),
            receiver: endpoint(accepted, Output::default()),
        };
        while fixture.sender.output.has_remaining() {
            fixture.transfer();
            fixture.receiver.read(false);
            fixture.sender.input.put(&mut fixture.receiver.output);
            fixture.sender.read(true);
        }
        // The buffer is allocated here so that its growth is not part of the measurement.
        fixture.sender.output.frames().reserve(2048 * BATCH);
        fixture
    }

    pub(crate) fn send_batch(&mut self, sections: &Bytes) {
        let Endpoint { transport, output, link, .. } = &mut self.sender;
        let link = link.expect("the sender has attached its link");
        for tag in 0..BATCH as u64 {
            transport.send(link, SendOptions::settled(tag), sections.into(), output);
        }
    }

    /// Moves what the sender has written to the receiver's input.
    pub(crate) fn transfer(&mut self) {
        self.receiver.input.put(&mut self.sender.output);
    }

    /// Decodes the receiver's input, and returns the number of messages in it.
    pub(crate) fn receive(&mut self) -> usize {
        self.receiver.read(false)
    }
}

impl Endpoint {
    fn read(&mut self, dialled: bool) -> usize {
        let (Self { transport, input, output, link }, mut messages) = (self, 0);
        while let Some(event) =
            transport.poll_event(input, output).expect("the other endpoint writes valid frames")
        {
            match event {
                Event::Message(message) => {
                    messages += usize::from(!black_box(message).payload.is_empty())
                }
                Event::Login(_) => transport.admit(&[], output),
                Event::Opened(_) if dialled => {
                    let session =
                        transport.begin(output).expect("a new connection can begin a session");
                    *link = transport.attach(session, Attach::sender("link", "a"), output).ok();
                }
                Event::Opened(_) => transport.open(output),
                Event::Attaching(link, attach) => {
                    transport.answer_attach(link, *attach, output);
                    transport.grant(link, BATCH as u32, false, output);
                }
                _ => {}
            }
        }
        messages
    }
}
