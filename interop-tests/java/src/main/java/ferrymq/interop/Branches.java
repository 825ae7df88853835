package ferrymq.interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import jakarta.jms.JMSException;
import jakarta.jms.XAConnection;
import jakarta.jms.XASession;
import java.util.ArrayList;
import java.util.List;
import javax.transaction.xa.XAException;
import javax.transaction.xa.XAResource;
import javax.transaction.xa.Xid;
import org.apache.activemq.ActiveMQXAConnectionFactory;
import org.apache.activemq.command.XATransactionId;

/** Prepares and commits XA branches through ActiveMQ's client, for the driver. */
final class Branches {
    private Branches() {}

    /** Prepares a branch that moves one message from the queue to the same name with ".out" after it. */
    static void prepare(String url, String queue) throws JMSException, XAException {
        try (XAConnection connection = new ActiveMQXAConnectionFactory(url).createXAConnection()) {
            connection.start();
            XASession session = connection.createXASession();
            var xid = new XATransactionId();
            xid.setFormatId(1);
            xid.setGlobalTransactionId(queue.getBytes(UTF_8));
            xid.setBranchQualifier(new byte[] {1});
            session.getXAResource().start(xid, XAResource.TMNOFLAGS);
            var message = session.createConsumer(session.createQueue(queue)).receive(20_000);
            session.createProducer(session.createQueue(queue + ".out")).send(message);
            session.getXAResource().end(xid, XAResource.TMSUCCESS);
            session.getXAResource().prepare(xid);
        }
    }

    /** Commits every branch that the broker lists, and returns each one's XA error code or zero. */
    static List<Integer> commitAll(String url) throws JMSException, XAException {
        try (XAConnection connection = new ActiveMQXAConnectionFactory(url).createXAConnection()) {
            XAResource resource = connection.createXASession().getXAResource();
            var codes = new ArrayList<Integer>();
            for (Xid xid : resource.recover(XAResource.TMSTARTRSCAN)) {
                try {
                    resource.commit(xid, false);
                    codes.add(XAResource.XA_OK);
                } catch (XAException failure) {
                    codes.add(failure.errorCode);
                }
            }
            return codes;
        }
    }
}
