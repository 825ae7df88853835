package ferrymq.interop;

import com.arjuna.ats.arjuna.common.arjPropertyManager;
import com.arjuna.ats.arjuna.common.recoveryPropertyManager;
import com.arjuna.ats.arjuna.recovery.RecoveryManager;
import com.arjuna.ats.internal.jta.recovery.arjunacore.XARecoveryModule;
import com.arjuna.ats.jta.TransactionManager;
import com.arjuna.ats.jta.recovery.XAResourceRecoveryHelper;
import jakarta.jms.TextMessage;
import jakarta.jms.XASession;
import java.util.Scanner;
import javax.transaction.xa.XAResource;
import javax.transaction.xa.Xid;
import org.apache.activemq.ActiveMQXAConnectionFactory;
import org.postgresql.xa.PGXADataSource;

/**
 * Moves one message from the queue "in" to the queue "out" and to the table "orders", in a
 * transaction that Narayana manages. Narayana keeps its log in the working directory.
 *
 * <p>The arguments are the broker's URL and the database's. The program prints {@code prepared} once
 * both have prepared. It then reads the broker's new URL, commits, recovers, and prints {@code done}.
 */
public final class TwoPhase {
    private static String brokerUrl;

    private TwoPhase() {}

    public static void main(String[] arguments) throws Exception {
        brokerUrl = arguments[0];
        arjPropertyManager.getCoreEnvironmentBean().setNodeIdentifier("test");
        recoveryPropertyManager.getRecoveryEnvironmentBean().setRecoveryBackoffPeriod(1);
        var database = new PGXADataSource();
        database.setUrl(arguments[1]);
        var sql = database.getXAConnection();
        XASession jms = connect();

        var manager = TransactionManager.transactionManager();
        manager.begin();
        manager.getTransaction().enlistResource(new Pause());
        manager.getTransaction().enlistResource(jms.getXAResource());
        manager.getTransaction().enlistResource(sql.getXAResource());
        var message = (TextMessage) jms.createConsumer(jms.createQueue("in")).receive(20_000);
        jms.createProducer(jms.createQueue("out")).send(message);
        try (var insert = sql.getConnection().prepareStatement("INSERT INTO orders VALUES (?)")) {
            insert.setString(1, message.getText());
            insert.execute();
        }
        manager.commit();

        recover(connect().getXAResource(), sql.getXAResource());
        System.out.println("done");
        System.exit(0);
    }

    private static XASession connect() throws Exception {
        var connection = new ActiveMQXAConnectionFactory(brokerUrl).createXAConnection();
        connection.start();
        return connection.createXASession();
    }

    private static void recover(XAResource... resources) {
        RecoveryManager recovery = RecoveryManager.manager(RecoveryManager.DIRECT_MANAGEMENT);
        XARecoveryModule.getRegisteredXARecoveryModule().addXAResourceRecoveryHelper(new XAResourceRecoveryHelper() {
            @Override
            public boolean initialise(String options) {
                return true;
            }

            @Override
            public XAResource[] getXAResources() {
                return resources;
            }
        });
        recovery.scan();
    }

    /** A resource that is enlisted first, so its commit comes between the others' two phases. */
    private static final class Pause implements XAResource {
        @Override
        public void commit(Xid xid, boolean isOnePhase) {
            System.out.println("prepared");
            brokerUrl = new Scanner(System.in).nextLine();
        }

        @Override public void start(Xid xid, int flags) {}
        @Override public void end(Xid xid, int flags) {}
        @Override public int prepare(Xid xid) { return XA_OK; }
        @Override public void rollback(Xid xid) {}
        @Override public void forget(Xid xid) {}
        @Override public Xid[] recover(int flags) { return new Xid[0]; }
        @Override public boolean isSameRM(XAResource other) { return other == this; }
        @Override public int getTransactionTimeout() { return 0; }
        @Override public boolean setTransactionTimeout(int seconds) { return false; }
    }
}
