package ferrymq.interop;

import static ferrymq.interop.Pairs.fromPair;
import static ferrymq.interop.Pairs.toPair;

import com.google.gson.annotations.SerializedName;
import jakarta.jms.BytesMessage;
import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.MessageEOFException;
import jakarta.jms.ObjectMessage;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import jakarta.jms.StreamMessage;
import jakarta.jms.TextMessage;
import java.io.Serializable;
import java.util.ArrayList;
import java.util.Enumeration;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** The JSON representation of a JMS message in the driver protocol. */
record Description(
        String kind,
        List<Object> body,
        List<Object> properties,
        boolean durable,
        int priority,
        String subject,
        @SerializedName("correlation_id") String correlationId,
        @SerializedName("reply_to") String replyTo,
        @SerializedName("group_id") String groupId) {

    private record Body(String kind, Object content) {}

    static Description of(Message message) throws JMSException {
        Body body = bodyOf(message);
        var properties = new LinkedHashMap<String, Object>();
        for (Enumeration<?> names = message.getPropertyNames(); names.hasMoreElements(); ) {
            String name = (String) names.nextElement();
            if (!name.startsWith("JMSX")) {
                properties.put(name, message.getObjectProperty(name));
            }
        }
        return new Description(
                body.kind,
                toPair(body.content),
                toPair(properties),
                message.getJMSDeliveryMode() == DeliveryMode.PERSISTENT,
                message.getJMSPriority(),
                message.getJMSType(),
                message.getJMSCorrelationID(),
                message.getJMSReplyTo() instanceof Queue queue ? queue.getQueueName() : null,
                message.getStringProperty("JMSXGroupID"));
    }

    Message build(Session session) throws JMSException {
        Message message = withBody(session, fromPair(body));
        for (var property : ((Map<?, ?>) fromPair(properties)).entrySet()) {
            message.setObjectProperty((String) property.getKey(), property.getValue());
        }
        message.setJMSType(subject);
        message.setJMSCorrelationID(correlationId);
        message.setJMSReplyTo(replyTo == null ? null : session.createQueue(replyTo));
        message.setStringProperty("JMSXGroupID", groupId);
        return message;
    }

    private static Body bodyOf(Message message) throws JMSException {
        if (message instanceof TextMessage text) {
            return new Body("text", text.getText());
        } else if (message instanceof BytesMessage) {
            return new Body("bytes", message.getBody(byte[].class));
        } else if (message instanceof MapMessage) {
            return new Body("map", message.getBody(Map.class));
        } else if (message instanceof StreamMessage stream) {
            return new Body("stream", itemsOf(stream));
        } else if (message instanceof ObjectMessage object) {
            return new Body("object", object.getObject());
        }
        return new Body("message", null);
    }

    private static List<Object> itemsOf(StreamMessage stream) throws JMSException {
        var items = new ArrayList<Object>();
        try {
            while (true) {
                items.add(stream.readObject());
            }
        } catch (MessageEOFException end) {
            return items;
        }
    }

    private Message withBody(Session session, Object content) throws JMSException {
        return switch (kind) {
            case "text" -> session.createTextMessage((String) content);
            case "object" -> session.createObjectMessage((Serializable) content);
            case "bytes" -> {
                BytesMessage message = session.createBytesMessage();
                message.writeBytes((byte[]) content);
                yield message;
            }
            case "map" -> {
                MapMessage message = session.createMapMessage();
                for (var entry : ((Map<?, ?>) content).entrySet()) {
                    message.setObject((String) entry.getKey(), entry.getValue());
                }
                yield message;
            }
            case "stream" -> {
                StreamMessage message = session.createStreamMessage();
                for (Object item : (List<?>) content) {
                    message.writeObject(item);
                }
                yield message;
            }
            default -> session.createMessage();
        };
    }
}
