//! Gives the AMQP client library a SASL layer that can carry a login as long as an access token.

use std::fmt::Debug;
use std::io::Cursor;

use fe2o3_amqp::connection::OpenError;
use fe2o3_amqp::frames::sasl::Frame;
use fe2o3_amqp::transport::Transport;
use fe2o3_amqp::transport::protocol_header::ProtocolHeaderCodec;
use ferrymq_net::Stream;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, join, split};
use tokio_util::codec::{FramedRead, FramedWrite};

/// The size limit of a SASL frame that is sent. The client library would stop at the 512 bytes that
/// every peer must accept (AMQP 1.0, section 5.3.1), and a token is longer.
const MAX_FRAME_BYTES: usize = 1 << 20;

/// Exchanges the SASL protocol headers, and returns the transport for the SASL frames.
pub(crate) async fn begin(stream: Stream) -> Result<Transport<Stream, Frame>, OpenError> {
    let (reader, writer) = split(stream);
    let writer = FramedWrite::new(writer, ProtocolHeaderCodec::new());
    let reader = FramedRead::new(reader, ProtocolHeaderCodec::new());
    let transport = Transport::negotiate_sasl_header(writer, reader).await?;
    let (mut writer, reader) = transport.into_framed_codec();
    writer.encoder_mut().set_max_frame_length(MAX_FRAME_BYTES);
    Ok(Transport::bind_to_framed_codec(writer, reader, None))
}

/// Returns the stream that follows the SASL outcome.
pub(crate) fn end(transport: Transport<Stream, Frame>) -> impl AsyncRead + AsyncWrite + Debug {
    let (writer, reader) = transport.into_framed_codec();
    // A broker may send its AMQP header together with the outcome.
    let unread = Cursor::new(reader.read_buffer().to_vec());
    join(unread.chain(reader.into_inner()), writer.into_inner())
}
